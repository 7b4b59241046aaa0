"""What an unedited script's data costs: a resume late in a pass, a loader-bound job, and a shuffled list."""

import re
import statistics
import subprocess
import sys

from benchmarks.launch import environment

START = """\
import io, os, random, signal, sys, time
import torch

size = int(sys.argv[1])
def note(value):
    io.FileIO("times", "a").write(f"{value}\\n".encode())

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
def train(x):
    optimizer.zero_grad()
    model(x).mean().backward()
    optimizer.step()
"""

# The batch after each stop comes twice: in the step for the proof, and as the next attempt's first.
SEEK = """
began = time.perf_counter()
time.sleep(1)  # in place of a real set-up
loader = torch.utils.data.DataLoader(torch.rand(size, 1), shuffle=True)
for number, x in enumerate(loader):
    if number in (11, size - 9):
        note(time.perf_counter() - began)
    if number < 20 or number > size - 20:
        train(x)
    if number in (10, size - 10):
        signal.raise_signal(signal.SIGUSR1)
"""

# A sample costs a fixed time of the processor. Real work varies with the machine and the heap's layout.
LOADER_BOUND = """
class Photos(torch.utils.data.Dataset):
    def __len__(self):
        return 32 * size
    def __getitem__(self, index):
        end = time.thread_time() + SECONDS
        while time.thread_time() < end:
            pass
        return torch.rand(1)
for epoch in range(3):
    began = time.perf_counter()
    for x in torch.utils.data.DataLoader(Photos(), 32, shuffle=True, num_workers=2):
        train(x)
    note(time.perf_counter() - began)
"""

SHUFFLED = """
rows = [(f"data/train/{number:09}.jpg", number % 1000) for number in range(size)]
for epoch in range(2):
    random.shuffle(rows)
    for step in range(3):
        train(torch.ones(1))
"""


def run(folder, text, size, *, is_ported=True, keys=""):
    """Return what the script has noted, and the seconds of each save."""
    folder.mkdir()
    (folder / "train.py").write_text(START + text)
    (folder / "job.yaml").write_text(f"script: train.py\nport: true\nargs: [{size}]\n{keys}")
    words = ["-m", "resumer", "submit", "job.yaml", "--local"] if is_ported else ["train.py", str(size)]
    command = [sys.executable, *words]
    log = subprocess.check_output(command, cwd=folder, env=environment(folder), text=True)
    noted = (folder / "times").read_text().split() if (folder / "times").exists() else []
    return list(map(float, noted)), list(map(float, re.findall(r"MB in ([\d.]+) s", log)))


def loader_bound(folder, repeats, batches, sample_seconds):
    """Return the time of a batch under plain Python, as text, and the share of that throughput which is left."""
    folder.mkdir()
    text = LOADER_BOUND.replace("SECONDS", str(sample_seconds))
    epochs = {True: [], False: []}
    for turn in range(2 * repeats):
        is_ported = turn % 2 == 0
        epochs[is_ported] += run(folder / f"{turn}", text, batches, is_ported=is_ported)[0][1:]
    plain = statistics.median(epochs[False])
    return f"{1000 * plain / batches:.0f} ms", plain / statistics.median(epochs[True])


def measure(folder, repeats, scale=1):
    _, early, _, late = run(folder / "seek", SEEK, 100_000 * scale)[0]
    light = loader_bound(folder / "light", repeats, 300 * scale, sample_seconds=0.0005)
    heavy = loader_bound(folder / "heavy", repeats, 60 * scale, sample_seconds=0.005)
    every = "checkpoint: {every: 2 steps}"
    saves = [run(folder / f"rows-{size}", SHUFFLED, size, keys=every)[1] for size in (0, 2_000_000 * scale)]
    return {
        "early": early,
        "late": late,
        "throughput": dict([light, heavy]),
        "shuffled": statistics.median(saves[1]) - statistics.median(saves[0]),
    }
