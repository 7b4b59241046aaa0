script: with_lightning.py
procs_per_node: 3
