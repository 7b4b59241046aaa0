"""Checkpoints outside a running job: load, export and import."""
