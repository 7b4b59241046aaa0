name: job
script: /tmp/project-functions/train.py
port: ["true"]
workdir: /tmp/project-functions
run_dir: /tmp/project-functions/runs/job
nodes: 1
procs_per_node: 3
cpus_per_proc: 1
env:
  ATEN_CPU_CAPABILITY: default
  MKL_CBWR: COMPATIBLE
  ONEDNN_MAX_CPU_ISA: SSE41
checkpoint:
  every: 10m
  memory: never
  keep: 3
  background: true
after_checkpoint:
  backlog: 8
  nodes: 1
  procs_per_node: 1
  cpus_per_proc: 1
preemption:
  signal: USR2
  warning: 2m
code:
  snapshot: true
  max_size: 100M
on_divergence: stop
divergence:
  factor: 5.0
  patience: 20
  max_skips: 10
retries: 3
restart: warm
prove: true
reduction: backend
resize: refuse
