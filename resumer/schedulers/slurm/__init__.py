"""Run jobs on Slurm.

Start with `queue.py`, the command's side, which submits the script of `batch.py`. `allocation.py` is the lead's side:
it starts each attempt with srun, and requeues the job. `commands.py` runs Slurm's commands for both.
"""
