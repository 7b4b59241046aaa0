"""Submit, ask after, cancel and requeue jobs, on Slurm or on this machine.

Start with `base.py`, which has the two interfaces: `Scheduler` for the command, and `Allocation` for the lead inside
a job. `local.py` is the shorter implementation, and `slurm/` the other.
"""
