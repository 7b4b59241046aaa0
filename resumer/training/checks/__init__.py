"""The observers whose findings decide whether a run is called exact.

Start at `prover`, which has two attempts make the same step. `auditor` looks at the script, `platform` at the nodes,
and `kernels` at determinism. `step_log` compares all steps that are made again. `tracing` runs only under
`resumer verify`, `debug` and `diff`.
"""
