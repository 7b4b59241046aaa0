script: train.py
procs_per_node: 3
