"""Every change that resumer makes to the whole process.

Each module has an `install` that checks the private names it needs and returns a function that undoes it.
"""
