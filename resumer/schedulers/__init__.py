"""Submit, ask, cancel and requeue: Slurm and this machine behind one interface."""
