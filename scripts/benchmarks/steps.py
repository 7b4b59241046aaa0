"""One rank of the step-time benchmark: short blocks of plain DDP and of resumer, alternating in one process."""

import contextlib
import json
import os
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import optimizer as optimizers
from torch.utils.data import DataLoader, DistributedSampler

import resumer

folder, elastic, repeats = Path(sys.argv[1]), sys.argv[2] == "elastic", int(sys.argv[3])
ordered = sys.argv[2] == "ordered"
SHARES, BLOCK = 4 if elastic else 1, 3
construct = DistributedDataParallel.__init__
logical = SHARES * int(os.environ["WORLD_SIZE"]) if elastic else None
run = resumer.start(
    0, run_dir=folder / "run", logical_ranks=logical, reduction="ordered" if ordered else "backend"
)


def network():
    layers = (layer for _ in range(8) for layer in (nn.Linear(512, 512), nn.GELU(), nn.Dropout(0.1)))
    return nn.Sequential(*layers).to(run.device)


ours = DistributedDataParallel(network())
plain = DistributedDataParallel.__new__(DistributedDataParallel)
construct(plain, network())
optimizer = {model: torch.optim.AdamW(model.parameters(), 1e-5) for model in (ours, plain)}
run.track(model=ours, optimizer=optimizer[ours])
rows = 4096 if run.device.type == "cuda" else 32
data = torch.utils.data.Subset(torch.randn(1, rows, 512), [0] * 100_000)
loaders = [DataLoader(data, sampler=DistributedSampler(data), batch_size=9) for _ in range(2)]
our_batches, plain_batches = iter(run.batches(loaders[0], elastic=elastic)), iter(loaders[1])


def backward(model, x):
    (loss := model(x.to(run.device)).pow(2).mean()).backward()
    return loss


def our_step():
    batch = next(our_batches)
    optimizer[ours].zero_grad()
    for x in batch if elastic else [batch]:
        loss = backward(ours, x)
    optimizer[ours].step()
    run.log(loss=loss)


def plain_step():
    optimizer[plain].zero_grad()
    for share in range(SHARES):
        with plain.no_sync() if share < SHARES - 1 else contextlib.nullcontext():
            backward(plain, next(plain_batches))
    optimizer[plain].step()


def block(step):
    hooks = (optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks)
    kept = [dict(each) for each in hooks]
    for each in hooks if step is plain_step else ():
        each.clear()  # resumer's own, which plain DDP must not pay for
    dist.barrier()
    began = time.perf_counter()
    for _ in range(BLOCK):
        step()
    dist.barrier()
    for each, content in zip(hooks, kept, strict=True):
        each.update(content)
    return (time.perf_counter() - began) / BLOCK


pairs = []
for number in range(2 + repeats * (10 if elastic else 60)):
    order = [our_step, plain_step][:: 1 if number % 2 else -1]
    pairs.append({step: block(step) for step in order})
if run.rank == 0:
    ratios = [pair[our_step] / pair[plain_step] for pair in pairs[2:]]
    low, ratio, high = statistics.quantiles(ratios)
    seconds = statistics.median(pair[plain_step] for pair in pairs[2:])
    figures = {"ratio": ratio, "low": low, "high": high, "seconds": seconds, "pairs": len(ratios)}
    (folder / "figures.json").write_text(json.dumps({**figures, "device": run.device.type}))
