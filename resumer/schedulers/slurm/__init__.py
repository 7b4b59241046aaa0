"""Slurm: its commands, the batch script, the queue, and the view from inside a job."""
