"""One rank of the checkpoint benchmark. All contenders alternate in each round, on the same live state."""

import contextlib
import gc
import json
import os
import re
import shutil
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from peers import PEERS
from torch import nn

import resumer
from resumer.checkpoint.format import tensors
from resumer.checkpoint.format.direct_io import PAGE, DirectWriter
from resumer.checkpoint.reader import Checkpoint
from resumer.training.base.component import SavedState
from resumer.training.base.loader import CheckpointLoader
from resumer.training.restore import select
from resumer.training.state.waypoints import Moment, Point

del __file__  # Or the peers' processes would run this file again.
folder, workload, repeats = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
run = resumer.start(0, run_dir=folder / "run", every="never", keep=1)
checkpointer, cuda = run._loop.checkpointer, run.device.type == "cuda"

saver = checkpointer.saves.saver


class Decoder(nn.Module):
    """GPT-2's shapes."""

    def __init__(self, width, words):
        super().__init__()
        self.words = nn.Embedding(words, width)
        self.places = nn.Embedding(1024, width)
        layers = (nn.TransformerEncoderLayer(width, 12, 4 * width, 0.0, batch_first=True) for _ in range(12))
        self.layers = nn.Sequential(*layers)

    def forward(self):
        rows, length = (8, 512) if cuda else (1, 16)
        places = torch.arange(length, device=run.device).expand(rows, -1)
        with torch.autocast("cuda", torch.bfloat16, enabled=cuda):
            return (
                (self.layers(self.words(places) + self.places(places)) @ self.words.weight.T)
                .logsumexp(2)
                .mean()
            )


class ManyTensors(nn.ParameterList):
    """With two moments and a step count each, 20,000 tensors."""

    def __init__(self):
        super().__init__(torch.randn(4096) for _ in range(5000))

    def forward(self):
        return torch.stack(list(self)).square().mean()


SIZES = {"gpt2": (768, 50257), "tenth": (240, 16384), "large": (2208, 50257)}
model = (Decoder(*SIZES[workload]) if workload in SIZES else ManyTensors()).to(run.device)
optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
for parameter in model.parameters():
    parameter.grad = torch.full_like(parameter, 0.01)
optimizer.step()
optimizer.zero_grad()
run.track(model=model, optimizer=optimizer)
run.ignore("peers", "peer", "raw", "pinned", "on_device", "figures")
run.ignore("name", "action", "before", "began")  # Or a restore would put back those of the save.
steps = iter(run.steps(10**9))
next(steps)
control = dist.new_group(backend="gloo")
peers = {name: peer(folder, cuda) for name, peer in PEERS.items()}
size = 3 * sum(parameter.nbytes for parameter in model.parameters())
raw = tensors.host_buffer(size // run.world_size).random_(256).numpy()
if cuda:
    on_device = torch.zeros(len(raw), dtype=torch.uint8, device=run.device)
    pinned = torch.empty(len(raw), dtype=torch.uint8, pin_memory=True)
figures = defaultdict(list)


def state():
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def slowest(number):
    dist.all_reduce(box := torch.tensor([float(number)], dtype=torch.float64), dist.ReduceOp.MAX, control)
    return box.item()


def now():
    if cuda:
        torch.cuda.current_stream().synchronize()
    return time.perf_counter()


def memory(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def calm():
    slowest(0)
    with saver._changing_folders:
        gc.collect()
        os.sync()
    Path("/proc/self/clear_refs").write_text("5")  # The peak of memory starts anew.
    slowest(0)


def timed(name, action):
    calm()
    before, began = memory("VmRSS"), now()
    action()
    figures[name].append(slowest(now() - began))
    figures[f"memory: {name}"].append(slowest(memory("VmHWM") - max(before, memory("VmRSS"))))


def step(before_update=bool):
    model().backward()
    before_update()
    optimizer.step()
    optimizer.zero_grad()


def beside_training(name, begin):
    """`begin` starts a save, and returns two functions: one waits for its copy, and one says whether it is over.

    The result is how far the save raised the peak of memory above that of plain steps.
    """
    calm()
    began = now()
    for _ in range(2):
        step()
        slowest(0)
    usual, waited = (now() - began) / 2, checkpointer.reporter.progress
    peak, began = memory("VmHWM"), now()
    copied, over = begin()
    blocked, gate, count = now() - began, waited.blocked_seconds, 0
    while not count or slowest(not over()):
        step(copied)
        count += 1
    figures[f"lost: {name}"].append(slowest(now() - began - count * usual))
    figures[f"blocked: {name}"].append(slowest(blocked + waited.blocked_seconds - gate))
    return memory("VmHWM") - peak


def ours(wait):
    run.save(wait=wait)
    next(steps)
    return bool, lambda: not saver.busy and not saver._changing_folders.locked()


def to_the_end(peer):
    _, over = peer.save(state())
    while not over():
        time.sleep(0.005)


def synced(path, write):
    with path.open("wb") as file:
        write(file)
        file.flush()
        os.fsync(file.fileno())


def clear():
    slowest(0)
    if run.rank == 0:
        for name in (*peers, "dcp"):
            shutil.rmtree(folder / name, ignore_errors=True)
        for path in folder.glob("*.bin"):
            path.unlink()


def cold(name, action):
    calm()  # No pruning may be under way.
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    timed(name, action)


def write_raw():
    with contextlib.closing(DirectWriter(folder / f"raw-{run.rank}.bin", 0, lambda: None)) as file:
        file.begin_with(raw.data)
        file.finish(b"")


def read_raw():
    """Past the page cache, as the raw write. That takes only whole pages."""
    with open(os.open(folder / f"raw-{run.rank}.bin", os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
        file.readinto(raw[: len(raw) - len(raw) % PAGE])


def torch_load():
    loaded = torch.load(folder / "torch.bin", run.device)
    model.load_state_dict(loaded["model"])
    optimizer.load_state_dict(loaded["optimizer"])


def restore():
    """All that a restart under `run.epochs` does with the checkpoint: the checks, the reading, and the loading."""
    directory, group = saver.workspace.run, checkpointer.group
    choice = select.choose(
        directory,
        group,
        checkpointer.saves.settings,
        saver.template.started_with,
        lambda: None,
        check_first=False,
    )
    loader = CheckpointLoader(Checkpoint(choice.folder, choice.manifest), group)
    saved = SavedState(loader, directory, checkpointer.reporter, [])
    checkpointer.state.objects.rewind(saved, Moment(0, Point.ITERATION))
    for component in checkpointer.state.components[
        1:
    ]:  # Not the data: the benchmark's own loop is under way.
        component.restore(saved)


for round_ in range(1 + repeats):
    timed("write: raw", write_raw)
    if cuda:
        timed("copy: raw", lambda: pinned.copy_(on_device))
    timed("write: resumer", lambda: ours(wait=True))
    timed(
        "write: torch.save",
        lambda: run.rank or synced(folder / "torch.bin", lambda file: torch.save(state(), file)),
    )
    timed("write: dcp.save", lambda: dcp.save(state(), checkpoint_id=folder / "dcp", process_group=control))
    for name, peer in peers.items():
        timed(f"write: {name}", lambda peer=peer: to_the_end(peer))
    cold("read: raw", read_raw)
    cold("read: dcp.load", lambda: dcp.load(state(), checkpoint_id=folder / "dcp", process_group=control))
    for name, action in (("read: torch.load", torch_load), ("read: resumer", restore)):
        optimizer.state.clear()  # as in a new process
        cold(name, action)
    clear()
    kept = saver._staging._buffer.nbytes  # from the round before
    figures["memory: background"].append(slowest(kept + beside_training("resumer", lambda: ours(wait=False))))
    for name, peer in peers.items():
        beside_training(name, lambda peer=peer: peer.save(state()))
    clear()
    if round_ == 0:  # It made everyone's buffers.
        figures.clear()

if run.rank == 0:
    medians = {name: statistics.median(values) for name, values in figures.items()}
    stored = sum(path.stat().st_size for path in run.dir.glob("checkpoints/step-*/*"))
    facts = {"bytes": size, "stored": stored, "share": size / run.world_size}
    (folder / "figures.json").write_text(json.dumps({**medians, **facts, "device": run.device.type}))
for peer in peers.values():
    peer.close()
