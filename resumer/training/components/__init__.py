"""Collect one rank's state for a checkpoint, and put it back.

Start at `training_state`, which lists every kind of state in the order of a restore. The largest kind is the
script's own objects: `script_objects` leads there, `object_capture` writes them into a state, and `object_restore`
gives them their saved values.
"""
