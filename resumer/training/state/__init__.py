"""The state that a checkpoint holds: tracked objects, all that the loop has changed, random generators and gradients.

A *tracked* object has a name in the checkpoint. `registry.py` keeps those, and `adapters.py` chooses how each is saved
and restored. `changes.py` finds all else that the loop has changed, with `resumer.snapshot`. Start with those three.
A *waypoint* is a small table of those changes as of a loop's or an iteration's start, for the code that runs again.
"""
