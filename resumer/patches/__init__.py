"""Make every change that resumer needs to the whole process: to torch, to Python and to other libraries.

Start with `base.py`. Most modules have an `install`, which checks the private names that it needs and returns a
function that undoes it. A rank installs some ahead of the script's first line (`supervisor/rank.py`), and those must
not import torch. `resumer.start` installs the others.
"""
