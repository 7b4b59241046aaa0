"""Where checkpoints live: the run directory, and the nodes' memory. `resumer.mirror.store` has the bucket."""
