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
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import resumer
from resumer.checkpoint.format import tensors
from resumer.checkpoint.format.direct_io import PAGE, DirectWriter
from resumer.checkpoint.reader import Checkpoint
from resumer.training.restore import select
from resumer.training.restore.loader import Loader
from resumer.training.restore.restorer import Restore
from resumer.training.state.changes.component import EPOCH

folder, workload, repeats = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
run = resumer.start(0, run_dir=folder / "run", every="never", keep=1)
checkpointer, cuda = run._loop.checkpointer, run.device.type == "cuda"

saver = checkpointer.saves.saver


def shapes():
    if workload == "small":
        return [(4096,)] * 5000  # With two moments and a step count each, 20,000 tensors.
    width, words = (768, 50257) if workload == "gpt2" else (240, 16384)
    block = [(width,)] * 6 + [
        (3 * width, width),
        (3 * width,),
        (width, width),
        (4 * width, width),
        (4 * width,),
        (width, 4 * width),
    ]
    return [(words, width), (1024, width), *block * 12, (width,), (width,)]


model = torch.nn.ParameterList(torch.randn(shape) for shape in shapes()).to(run.device)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for parameter in model.parameters():
    parameter.grad = torch.full_like(parameter, 0.01)
optimizer.step()
run.track(model=model, optimizer=optimizer)
steps = iter(run.steps(10**9))
next(steps)
control, background = dist.new_group(backend="gloo"), dist.new_group(backend="gloo")
stager = DefaultStager(StagingOptions(cuda, False, cuda, cuda))
work = torch.randn(1024, 1024, device=run.device)
size = 3 * sum(parameter.nbytes for parameter in model.parameters())
raw = tensors.host_buffer(size // run.world_size).random_(256).numpy()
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


def step():
    """Stands in for a forward and a backward pass. The optimizer's step is real."""
    for _ in range(400 if cuda else 12):
        work @ work
    optimizer.step()


def beside_training(name, begin):
    """`begin` starts a save, and returns a function that says whether it is over.

    The result is how far the save raised the peak of memory above that of plain steps.
    """
    calm()
    began = now()
    for _ in range(2):
        step()
        slowest(0)
    usual, waited = (now() - began) / 2, checkpointer.reporter.progress
    peak, began = memory("VmHWM"), now()
    over = begin()
    blocked, gate, count = now() - began, waited.blocked_seconds, 0
    while not count or slowest(not over()):
        step()
        count += 1
    figures[f"lost: {name}"].append(slowest(now() - began - count * usual))
    figures[f"blocked: {name}"].append(slowest(blocked + waited.blocked_seconds - gate))
    return memory("VmHWM") - peak


def ours(wait):
    run.save(wait=wait)
    next(steps)
    return lambda: not saver.busy and not saver._changing_folders.locked()


def async_save():
    response = dcp.async_save(
        state(), checkpoint_id=folder / "async", process_group=background, async_stager=stager
    )
    if staged := getattr(response, "staging_completion", None):
        staged.result()
    return getattr(response, "upload_completion", response)


def synced(path, write):
    with path.open("wb") as file:
        write(file)
        file.flush()
        os.fsync(file.fileno())


def clear():
    slowest(0)
    if run.rank == 0:
        for name in ("async", "dcp"):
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
    loader = Loader(Checkpoint(choice.folder, choice.manifest), group)
    restoring = Restore(loader, checkpointer.state, directory, [])
    restoring.objects.put(EPOCH)
    restoring.load_ours(restoring.objects.put(None)[0])


for round_ in range(1 + repeats):
    timed("write: raw", write_raw)
    timed("write: resumer", lambda: ours(wait=True))
    timed(
        "write: torch.save",
        lambda: run.rank or synced(folder / "torch.bin", lambda file: torch.save(state(), file)),
    )
    timed("write: dcp.save", lambda: dcp.save(state(), checkpoint_id=folder / "dcp", process_group=control))
    timed("write: async_save", lambda: async_save().result())
    cold("read: raw", read_raw)
    cold("read: dcp.load", lambda: dcp.load(state(), checkpoint_id=folder / "dcp", process_group=control))
    for name, action in (("read: torch.load", torch_load), ("read: resumer", restore)):
        optimizer.state.clear()  # as in a new process
        cold(name, action)
    clear()
    kept = saver._staging._buffer.nbytes  # from the round before
    figures["memory: background"].append(slowest(kept + beside_training("resumer", lambda: ours(wait=False))))
    beside_training("async_save", lambda: async_save().done)
    clear()
    if round_ == 0:  # It made everyone's buffers.
        figures.clear()

if run.rank == 0:
    medians = {name: statistics.median(values) for name, values in figures.items()}
    stored = sum(path.stat().st_size for path in run.dir.glob("checkpoints/step-*/*"))
    facts = {"bytes": size, "stored": stored, "share": size / run.world_size}
    (folder / "figures.json").write_text(json.dumps({**medians, **facts, "device": run.device.type}))
stager.close()
