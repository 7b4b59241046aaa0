"""`port: true`: find the training loops in a script's source, and write the edit that hands them to resumer.

Nothing here runs the script or changes a file. `resumer/ported.py` has what the edit calls.
"""
