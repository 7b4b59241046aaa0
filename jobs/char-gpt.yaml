# A small transformer that learns to write Python's own documentation, one character at a time.
script: char_gpt.py
args: [--epochs, 3]
nodes: 2
procs_per_node: 2
time: 30m
checkpoint:
  every: 100 steps
