"""Read a job file and validate it.

Start with `spec.py`, which declares each key. `load.py` then leads from the file, through `document.py` and
`layers.py`, to one `Job` for each run.
"""
