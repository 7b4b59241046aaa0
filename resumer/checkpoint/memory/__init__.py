"""Keep checkpoints in the nodes' memory, so that a restart on the same nodes reads no disk.

The ranks write them, and each node's supervisor holds them. Start with `holder.py`, which hands the files between the
two. `write_out.py` copies them to the run directory. Nothing here imports torch.
"""
