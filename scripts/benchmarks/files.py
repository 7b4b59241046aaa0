"""Measure what the view of the script's files costs a script that opens 100,000 data files."""

import json
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from resumer.files.view import View
from resumer.rundir.layout import RunDir

COUNT = 100_000
BLOCK = 500

os.chdir(sys.argv[1])
Path("data").mkdir()
paths = [f"data/{number}.npy" for number in range(COUNT)]
for path in paths:
    np.save(path, np.zeros(1000, np.float32))
run = RunDir(Path("run").absolute())
run.create("run")
view = View(run, 1, 0, ())


def read_bytes(path):
    with open(path, "rb") as file:
        file.read()


def seconds(read, block, with_view):
    undo = view.install() if with_view else None
    for path in block:  # Patching the functions has emptied the processor's caches.
        read(path)
    began = time.thread_time()
    for path in block:
        read(path)
    spent = time.thread_time() - began
    if undo:
        undo()
    return spent


figures = {}
for phase in ("the set-up", "the loop"):
    for name, read in (("with `np.load`", np.load), ("as bytes", read_bytes)):
        pairs = []
        for number, start in enumerate(range(0, COUNT, BLOCK)):
            block = paths[start : start + BLOCK]
            pairs.append({way: seconds(read, block, way) for way in (bool(number % 2), not number % 2)})
        figures[f"{name} in {phase}"] = {
            "plain": sum(pair[False] for pair in pairs),
            "ratio": statistics.median(pair[True] / pair[False] for pair in pairs),
        }
    view.train()
print(json.dumps(figures))
