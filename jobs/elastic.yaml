# Twelve logical ranks on however many nodes are free. The result does not depend on that number.
script: with_logical_ranks.py
logical_ranks: 12
nodes: 1-3
