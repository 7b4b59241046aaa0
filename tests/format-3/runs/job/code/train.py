"""Whole numbers only, so that the result is the same on any processor."""

import collections
import os
import random
import time

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler

import resumer

run = resumer.start(seed=7)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1, bias=False))
torch.nn.init.zeros_(model.module.weight)
optimizer = torch.optim.SGD(model.parameters(), 1, momentum=1)
data = range(24)
loader = DataLoader(data, sampler=DistributedSampler(data), batch_size=2)
extra = run.stream(DataLoader(range(5), shuffle=True))
seen, carried = [], 0
run.track_per_rank(seen=seen)
Pair = collections.namedtuple("Pair", "step numbers")
recent, counts, noise = collections.deque(maxlen=20), np.zeros(3, int), np.random.default_rng(1)


class Meter:
    def __init__(self):
        self._total = 0

    def add(self, number):
        self._total += number
        return self._total


def train(*numbers):
    optimizer.zero_grad()
    (3 * model(torch.tensor(numbers, dtype=torch.float32))).backward()
    model.module.weight.grad.round_()
    optimizer.step()
    seen.append(list(numbers))
    run.log(total=model.module.weight.sum())


for step in run.steps(2):
    train(step, 1, run.rank)
after_first_loop = int(model.module.weight.sum())
for _ in run.epochs(2):
    meter = Meter()
    for batch in run.batches(loader):
        carried += int(next(extra)) + random.getrandbits(4)
        recent.extend(Pair(run.step, np.arange(n, n + 2)) for n in range(4))
        counts[run.step % 3] += meter.add(int(noise.integers(9))) + recent[0].numbers[1]
        carried += int(counts.sum()) % 7
        train(int(batch.sum()) + after_first_loop, carried, int(np.random.randint(9) + torch.randint(9, ())))
        if run.step == 7 and "HOLD" in os.environ:  # This is where the stored run was paused.
            time.sleep(float(os.environ["HOLD"]))
