"""The types that the rest of training is written against, and the reading of a checkpoint into a rank.

Start with `component.py`: each kind of state is a `Component`, which adds itself to a `Capture` at a save, and takes
itself from a `SavedState` (on top of `loader.py`) at a restore. `observer.py` lists the points at which
checks look into the loop, and `position.py` says where in the script's loops a run is.
"""
