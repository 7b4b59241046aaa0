"""Lets the ranks agree on small things, over channels that the script's own collectives never use.

Start with `group.py`: a `Group` holds this rank's number and device, and has the collectives. `vote.py` decides at
which step all ranks save or stop, and `barrier.py` is how they meet around a save.
"""
