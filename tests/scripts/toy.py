"""A small DDP job with every ordinary feature behind a switch. The variable CASE holds the switches.

Each rank appends what it saw in each step to `seen-RANK.jsonl` in the run directory, and leaves a digest of
its final state in `final-RANK`.
"""

import contextlib
import hashlib
import io
import json
import os
import random
import runpy
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data as td

import resumer

CASE = json.loads(os.environ.get("CASE", "{}"))
option = CASE.get
WIDTH = 24


def sample(index):
    noise = torch.randn(WIDTH) * 0.1 + random.random() + np.random.rand()
    if option("clock"):
        noise += time.time() % 1
    return torch.sin(torch.arange(WIDTH) * (index + 1.0)) + noise, index


class Samples(td.Dataset):
    def __init__(self):
        self.private = np.random.default_rng(5)

    def __len__(self):
        return option("length", 42)

    def __getitem__(self, index):
        if option("count_loads"):
            with io.FileIO(option("count_loads"), "a") as file:  # Unlike `open`, this is not taken back.
                file.write(b".")
        x, index = sample(int(index))
        return x + self.private.random(), index


class Stream(td.IterableDataset):
    def __init__(self, rank):
        self.rank, self.done = rank, 0

    def indices(self):
        worker = td.get_worker_info()
        count = 14 + (4 * self.rank if option("uneven") else 0)
        return list(range(100 * self.rank, 100 * self.rank + count))[
            worker.id if worker else 0 :: worker.num_workers if worker else 1
        ]

    def __iter__(self):
        pool = self.indices()
        while pool:
            yield sample(pool.pop(random.randrange(len(pool))))


class StreamWithState(Stream):
    def __iter__(self):
        for index in self.indices()[self.done :]:
            self.done += 1
            yield sample(index)
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class ShufflesInPlace(td.Sampler):
    def __init__(self, rank):
        self.order, self.passes = list(range(rank, 42, 3)), 0

    def __iter__(self):
        random.shuffle(self.order)
        yield from ((index + self.passes) % 42 for index in self.order)
        self.passes += 1

    def __len__(self):
        return len(self.order)


def from_row(row):
    return dict(zip("xi", sample(row["index"]), strict=True))


def collate_rows(rows):
    return td.default_collate([(torch.as_tensor(row["x"]), row["i"]) for row in rows])


def make_loader(run):
    kind, data, loader = option("data", "distributed"), Samples(), td.DataLoader
    how = {"batch_size": option("batch_size", 4), "num_workers": option("workers", 0)}
    if how["num_workers"]:
        how |= {
            "multiprocessing_context": option("context", "fork"),
            "persistent_workers": option("persistent", False),
        }
    if kind.startswith("stateful"):
        from torchdata.stateful_dataloader import StatefulDataLoader as loader
    if kind in ("distributed", "stateful_map"):
        return loader(data, sampler=td.DistributedSampler(data), **how)
    if kind in ("shuffle", "generator", "stateful_shuffle"):
        generator = torch.Generator().manual_seed(run.rank) if kind == "generator" else None
        data = data if option("logical") else td.Subset(data, range(14))
        return loader(data, shuffle=True, generator=generator, **how)
    if kind == "weighted":
        return loader(data, sampler=td.WeightedRandomSampler(range(1, 43), 14), **how)
    if kind == "batch_sampler":
        batches = td.BatchSampler(td.RandomSampler(data, num_samples=14), how.pop("batch_size"), False)
        return loader(data, batch_sampler=batches, **how)
    if kind == "in_place":
        return loader(data, sampler=ShufflesInPlace(run.rank), **how)
    if kind == "list":
        return [td.default_collate([sample(4 * n + run.rank + i) for i in range(4)]) for n in range(4)]
    if kind.endswith(("hub", "hub_shuffled")):
        import datasets

        rows = datasets.load_dataset("json", data_files=option("files"), split="train", streaming=True)
        rows = rows.shuffle(seed=run.rank, buffer_size=5) if kind.endswith("shuffled") else rows
        return loader(rows.map(from_row), collate_fn=collate_rows, **how)
    return loader(StreamWithState(run.rank) if kind == "stateful_stream" else Stream(run.rank), **how)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        width = option("width", 48)
        self.first, self.last = nn.Linear(WIDTH, width), nn.Linear(width, WIDTH)
        self.norm = nn.BatchNorm1d(width) if option("batchnorm") else nn.Identity()
        self.middle = nn.Sequential(
            nn.Linear(width, width), nn.Tanh(), nn.Dropout(0.2), nn.Linear(width, width)
        )
        self.sometimes = nn.Linear(width, width) if option("find_unused") else None
        if option("tied"):
            self.middle[3].weight = self.middle[0].weight

    def forward(self, x, both=True):
        hidden = self.middle(self.norm(self.first(x)))
        return self.last(self.sometimes(hidden) if self.sometimes and both else hidden)


def wrap(network):
    if option("bare_model"):
        return network
    model = DistributedDataParallel(
        network,
        static_graph=option("static_graph", False),
        find_unused_parameters=option("find_unused", False),
        gradient_as_bucket_view=option("bucket_view", False),
        bucket_cap_mb=None if option("compile") else 0.005,
    )
    if option("hook") == "fp16":
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        model.register_comm_hook(None, fp16_compress_hook)
    return torch.compile(model, backend=option("compile")) if option("compile") else model


def make_optimizer(model):
    if option("zero"):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def digest(*values):
    total = hashlib.sha256()
    for value in values:
        if isinstance(value, torch.Tensor):
            total.update(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes())
        elif isinstance(value, dict):
            total.update(digest(*value.values()).encode())
        else:
            total.update(repr(value).encode())
    return total.hexdigest()[:16]


def main():
    faults = runpy.run_path(str(Path(__file__).with_name("faults.py")))["Faults"](CASE)
    early = None
    if option("own_group"):
        torch.distributed.init_process_group("gloo")
        torch.manual_seed(0)
        early = wrap(Net())
    run = resumer.start(
        option("seed", 0),
        run_dir=option("run_dir"),
        exact_reduction=option("exact_reduction", True),
        logical_ranks=option("logical"),
        **option("start", {}),
    )
    faults.started(run)
    loader = make_loader(run)
    dtype = torch.bfloat16 if option("bf16") == "weights" else torch.float32
    model = early or wrap(Net().to(run.device, dtype))
    optimizer = make_optimizer(model)
    schedules = torch.optim.lr_scheduler
    state = {"model": model, "optimizer": optimizer, "tally": {"epochs_begun": 0, "noise": 0.0, "loss": 0.0}}
    if option("schedule") == "step":
        stages = [
            schedules.LinearLR(optimizer, 0.1, total_iters=3),
            schedules.CosineAnnealingLR(optimizer, 9),
        ]
        state["scheduler"] = scheduler = schedules.SequentialLR(optimizer, stages, [3])
    elif option("schedule") == "epoch":
        state["scheduler"] = scheduler = schedules.MultiStepLR(optimizer, [1, 2], 0.5)
    if option("ema"):
        state["ema"] = torch.optim.swa_utils.AveragedModel(getattr(model, "module", model), use_buffers=True)
    if option("critic"):
        state["critic"] = DistributedDataParallel(nn.Sequential(nn.Linear(WIDTH, 33), nn.Linear(33, 1)))
        state["critic_optimizer"] = torch.optim.SGD(state["critic"].parameters(), 0.01, momentum=0.9)
    state["scaler"] = scaler = torch.amp.GradScaler(
        run.device.type, growth_interval=3, enabled=option("scaler", False)
    )
    private, counter = torch.Generator().manual_seed(run.rank), {"calls": 0}
    tally = state.pop("tally")
    run.track(**state)
    run.ignore(*option("ignore", ()))
    run.track_per_rank(tally=tally)
    validation = td.DataLoader(Samples(), 21, **option("validation")) if "validation" in CASE else []
    every, epoch, unwritten = option("accumulate", 1), 0, []

    def learn(number, x, indices, rank):
        x = x.to(run.device, dtype) * (1 + random.random() / 10 + np.random.rand() / 10)
        if option("private_generator"):
            x = x + torch.randn(x.shape, generator=private)
        steps_now = (number + 1) % every == 0 or number + 1 == option("last_batch")
        with model.no_sync() if option("no_sync") and not steps_now else contextlib.nullcontext():
            with torch.autocast(run.device.type, torch.bfloat16, enabled=option("bf16") == "autocast"):
                output = model(x, (run.step + run.rank) % 3 == 0 if option("find_unused") else True)
            loss = (output - x).float().pow(2).mean() * (1 + tally["noise"] / 100)
            if option("critic"):
                loss = loss + state["critic"](output).pow(2).mean()
            if option("private_counter") == run.rank:
                counter["calls"] += 1
                loss = loss * (1 + counter["calls"] / 10)
            scaler.scale(loss * (float("inf") if run.step == option("overflow") else 1)).backward()
        tally["loss"] += loss.item()
        seen = [run.step, epoch, number, indices.tolist(), digest(x, loss), optimizer.param_groups[0]["lr"]]
        unwritten.append((rank, json.dumps([*seen, scaler.get_scale()]) + "\n"))
        run.log(loss=loss)
        return steps_now

    def update():
        if option("clip"):
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=not option("keep_grads"))
        if option("critic") and run.step % 3 == 0:
            state["critic_optimizer"].step()
            state["critic_optimizer"].zero_grad()
        if option("schedule") == "step":
            scheduler.step()
        if option("ema"):
            state["ema"].update_parameters(getattr(model, "module", model))

    for epoch in run.epochs(option("epochs", 3)):
        if option("epoch_code"):
            tally["epochs_begun"] += 1
            tally["noise"] += torch.rand(()).item()
            next(model.parameters()).data.mul_(0.99)
        with model.join() if option("uneven") else contextlib.nullcontext():
            for number, batch in enumerate(run.batches(loader, elastic=bool(option("logical")))):
                faults.before(run)
                if option("logical"):
                    steps_now = [learn(number, *share, batch.rank) for share in batch][-1]
                else:
                    steps_now = learn(number, *batch, run.rank)
                if steps_now:
                    update()
                while unwritten:  # After the optimizer's step, so that a stop has its proof.
                    rank, line = unwritten.pop(0)
                    with (run.dir / f"seen-{rank}.jsonl").open("a") as file:
                        file.write(line)
                faults.after(run)
                if number + 1 == option("break_at"):
                    break
        if option("schedule") == "epoch":
            scheduler.step()
        if option("epoch_code"):
            tally["noise"] += random.random() + number
        model.eval()
        with torch.no_grad():
            for x, _ in validation:
                model(x)
        model.train()
        run.log(epoch=epoch)

    inner = getattr(optimizer, "optim", optimizer)
    parts = [value.state_dict() for value in state.values() if isinstance(value, nn.Module)]
    final = digest(
        *parts, inner.state_dict()["state"], tally, torch.rand(2), random.random(), np.random.rand()
    )
    if run.rank == 0 or not option("logical"):
        (run.dir / f"final-{run.rank}").write_text(final)


if __name__ == "__main__":
    main()
