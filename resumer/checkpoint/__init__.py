"""Write, commit, check, read and prune checkpoints.

This package is handed the state, and knows nothing of when to save. Start with `writer.py` and `reader.py`, and then
read the commit in `directory_store.py`. `format/` has the bytes, and `interop/` the exchange with other tools.

A store is one writer's access to a run's checkpoints: in the run directory, in a node's memory (`memory_store.py`), or
in a bucket (`resumer.mirror.store`). Its `begin` returns a draft, and a checkpoint is whole from the moment that the
draft is committed. Once a later writer has taken over, an earlier one gets `Superseded` if it commits or deletes.
"""
