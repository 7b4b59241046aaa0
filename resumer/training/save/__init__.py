"""Decide with the other ranks when to save, and write the checkpoint.

Start at `checkpointer`, which the loop calls between two iterations. To follow a stop, go on to `schedule` (one save
after another), `saver` (one save), `tiers` (where it goes) and `last_step` (the step for the proof).
"""
