# Four runs in one job array, two at a time.
script: char_gpt.py
procs_per_node: 2
sweep:
  grid:
    --epochs: [1, 2]
    --characters: [20000, 40000]
  parallel: 2
