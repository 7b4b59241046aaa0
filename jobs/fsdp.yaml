# Two replicas, each sharded over two ranks.
script: with_fsdp.py
args: [--replicas, 2]
nodes: 2
procs_per_node: 2
