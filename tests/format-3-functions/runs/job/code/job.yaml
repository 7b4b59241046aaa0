script: train.py
port: true
procs_per_node: 3
# The kernels that every x86 processor has. Plain Adam is avoided: its square root rounds by the processor.
env:
  ATEN_CPU_CAPABILITY: default
  MKL_CBWR: COMPATIBLE
  ONEDNN_MAX_CPU_ISA: SSE41
