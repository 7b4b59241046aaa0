# Run it with `resumer submit job.yaml`. Only `script` is required.
script: train.py
args: [--epochs, 3]

nodes: 1
procs_per_node: 2         # default: gpus_per_node, else 1
# gpus_per_node: 4
# cpus_per_proc: 8
# memory: 64G             # per node
time: 30m                 # of one attempt: the run goes on over as many as it needs

checkpoint:
  every: 10m              # or `500 steps`, or auto
  keep: 3

# setup: [module load cuda]
# slurm: {partition: low, account: my-lab}
