script: with_accelerate.py
procs_per_node: 3
