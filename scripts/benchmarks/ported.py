"""What `port: true` costs: a step and the look, each beside the same script under plain Python."""

import os
import statistics
import subprocess
import sys
import time

from benchmarks.launch import environment

# The two processes take turns, in blocks of steps. The look ends before the first turn does.
SCRIPT = """\
import io, os, sys, time
import torch
from torch import nn

name, other = sys.argv[1:]
def note(what, value):
    io.FileIO(f"{name}.times", "a").write(f"{what} {value}\\n".encode())

note("start", time.time())
torch.manual_seed(0)
model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(512, 512), nn.GELU(), nn.Dropout(0.1))))
optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
loader = torch.utils.data.DataLoader(torch.randn(288 * (3 * BLOCKS + 3), 512), 288, shuffle=True)
time.sleep(5)  # in place of a real set-up
for number, x in enumerate(loader):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
    if number == 1:
        note("second", time.time())
    if number % 3 == 2:
        if number > 2:
            note("block", time.perf_counter() - began)
        is_last = number == len(loader) - 1
        if (not is_last) if name == "plain" else number > 2:
            io.FileIO(f"{other}.turn", "w").write(b"!")
        if not is_last:
            io.FileIO(f"{name}.turn").read(1)
        began = time.perf_counter()
"""


def measure(folder, repeats):
    (folder / "train.py").write_text(SCRIPT.replace("BLOCKS", str(40 * repeats)))
    (folder / "job.yaml").write_text("script: train.py\nport: true\nargs: [ported, plain]")
    for name in ("plain", "ported"):
        os.mkfifo(folder / f"{name}.turn")

    def start(*words):
        quiet = subprocess.DEVNULL
        return subprocess.Popen([sys.executable, *words], cwd=folder, env=environment(folder), stdout=quiet)

    def times(name, kind):
        path = folder / f"{name}.times"
        lines = path.read_text().splitlines() if path.exists() else []
        return [float(value) for what, value in map(str.split, lines) if what == kind]

    with start("-m", "resumer", "submit", "job.yaml", "--local") as ported:
        while not times("ported", "second") and ported.poll() is None:
            time.sleep(0.1)
        if ported.poll() is not None or start("train.py", "plain", "ported").wait() or ported.wait():
            sys.exit("the ported script failed.")
    pairs = list(zip(times("ported", "block"), times("plain", "block"), strict=True))[2:]
    low, ratio, high = statistics.quantiles(ours / plain for ours, plain in pairs)
    look, second_attempt = times("ported", "start")
    return {
        **{"ratio": ratio, "low": low, "high": high, "pairs": len(pairs)},
        "seconds": statistics.median(plain for _, plain in pairs) / 3,
        "look": second_attempt - look,
        "two steps": times("plain", "second")[0] - times("plain", "start")[0],
    }
