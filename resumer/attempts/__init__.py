"""Record the life of an attempt: how it ended, and what follows.

The lead uses this package, and so does rank 0 of a script that has no supervisor. Start with `decide.py`, a pure
function from what happened to the next action. `log.py` writes the records.
"""
