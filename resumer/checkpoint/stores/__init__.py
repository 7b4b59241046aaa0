"""Hold a run's checkpoints: in the run directory, or in the nodes' memory. `resumer.mirror.store` has the bucket.

Start with `directory.py`, which has the rule for a commit. A checkpoint is whole from the moment that its store lists
it. A store is one writer's access to a run's checkpoints, and all three have the same four calls:

    fence()               Become the one writer. From here on no earlier one can commit or delete.
    begin(serial, step)   Return a draft. All who give the same numbers work on the same one.
    list()                Return the checkpoints, newest first.
    delete(folder)        Remove one of those that `list` gave.

`fence`, `delete` and a draft's `commit` raise `Superseded` once a later writer has taken over.
"""
