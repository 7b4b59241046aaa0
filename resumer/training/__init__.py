"""The `run` object: loop, stop agreement, random state, data position and reduction order."""
