"""Write, commit, check, read and prune checkpoints.

This package is handed the state, and knows nothing of when to save. Start with `writer.py` and `reader.py`, and then
read the commit in `stores/directory.py`. `format/` has the bytes, `memory/` the copies in the nodes' memory, and
`interop/` the exchange with other tools.
"""
