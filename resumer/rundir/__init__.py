"""Read and write the run directory, through which the command, the lead and the ranks learn of each other.

Start with `layout.py`, which says where things are, and `records.py`, which defines what is in them. A run's state is
not stored: `states.py` derives it from the records.
"""
