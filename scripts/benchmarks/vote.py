"""One vote among 64 real processes, in rounds and as gloo's ring. Run as a script: it forks before it has a thread."""

import json
import os
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from resumer.training.coordination.group import Group

RANKS, folder = 64, Path(sys.argv[1])
children, rank = [], 0
for number in range(1, RANKS):
    if (child := os.fork()) == 0:
        children, rank = [], number
        break
    children.append(child)
group = Group.__new__(Group)
group.connect(dist.FileStore(str(folder / "store"), RANKS), rank, RANKS, patience=300)
ways, ballot = {"rounds": group._rounds, "ring": None}, torch.zeros(9, dtype=torch.uint8)
seconds = {name: [] for name in ways}
for name in [*ways] * 5:
    group._rounds, began = ways[name], time.perf_counter()
    for _ in range(10):
        group.start_maximum(ballot)()
    seconds[name].append((time.perf_counter() - began) / 10)
if rank == 0:
    print(json.dumps({name: statistics.median(each) for name, each in seconds.items()}), flush=True)
group.store.set(f"done/{rank}", "")
group.store.wait([f"done/{each}" for each in range(RANKS)])
for child in children:
    os.waitpid(child, 0)
os._exit(0)
