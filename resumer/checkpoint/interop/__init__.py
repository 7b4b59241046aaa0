"""Use checkpoints outside a running job.

Start with `load.py`, which is behind `resumer.load`. `export.py` writes a checkpoint for other tools, and
`importers.py` makes one of theirs step 0 of a run.
"""
