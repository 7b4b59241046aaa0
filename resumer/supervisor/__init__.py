"""Run torchrun on each node, watch it, and decide what follows an attempt."""
