"""Define what a checkpoint's bytes mean. Nothing here decides when to save or what to keep.

Start with `manifest.py`, which lists a checkpoint's files, and `rankfile.py`, which lays out one of them. `trees.py`
turns state into JSON and tensors, and back.
"""
