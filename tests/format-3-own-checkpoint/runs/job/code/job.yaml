script: train.py
port: true
procs_per_node: 3
env:  # The kernels that every x86 processor has.
  ATEN_CPU_CAPABILITY: default
  MKL_CBWR: COMPATIBLE
  ONEDNN_MAX_CPU_ISA: SSE41
