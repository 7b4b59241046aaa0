"""Checkpoints in the nodes' memory. The ranks write them, and each node's supervisor holds them. None imports torch."""
