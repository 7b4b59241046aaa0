"""Hold a run's checkpoints: in the run directory, or in the nodes' memory. `resumer.mirror.store` has the bucket.

Start with `directory.py`, which has the rule for a commit. A store is one writer's access to a run's checkpoints.
Its `begin` returns a draft, and a checkpoint is whole from the moment that the draft is committed. Once a later writer
has taken over, an earlier one gets `Superseded` if it commits or deletes.
"""
