# The script never imports resumer. It gets submit, signals, requeue, retries, logs and status.
script: unchanged.py
procs_per_node: 2
preemption: {signal: USR1}
