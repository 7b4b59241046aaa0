"""The loop makes objects that a checkpoint rebuilds by resumer's own functions, and turns a switch."""

import threading; import resumer
import weakref

import torch
from common import RANK, hold, network, write_result


class Ramp:
    def __init__(self, start):
        self.value, self.lock = start, threading.Lock()

    def advance(self):
        with self.lock:
            self.value *= 0.9
        return self.value


def scaled_by(factor):
    return lambda loss: loss * factor


torch.distributed.init_process_group("gloo")
torch.manual_seed(RANK)
model = torch.nn.parallel.DistributedDataParallel(network())
optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
batches = list(torch.rand(6, 2, 4))
scale, advance, owner, pool = scaled_by(1), Ramp(1).advance, None, set(range(9))

for epoch in resumer.ported.epochs(range(3)):
    for index, batch in enumerate(resumer.ported.batches(batches)):
        loss = scale((model(batch) - batch).square().mean()) * advance()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if (epoch, index) == (0, 3):
            scale, advance, owner = scaled_by(3), Ramp(2).advance, weakref.ref(model)
            pool.remove(4)
            torch.set_default_dtype(torch.float64)
        if (epoch, index) == (1, 1):
            hold()
write_result(model.parameters(), owner() is model, torch.get_default_dtype(), list(pool))
