"""The state of a script is whatever has changed since its loop was entered.

Set-up runs again in every attempt. So an object that exists at the loop's entry can be found again by its path from
the script's variables. A checkpoint holds what has changed in those objects, and newer objects by value. A restore
writes the changes back in place, so every other reference to an object stays good.
"""
