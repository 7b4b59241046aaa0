"""Choose a checkpoint, read it, and put its state back.

Start at `select`, which chooses the checkpoint inside `resumer.start`. `restorer` then restores it in stages, as the
script enters its loops.
"""
