"""One rank of the benchmark of saving what has changed, and of watching for divergence."""

import collections
import functools
import json
import os
import pickle
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.utils.data import DataLoader

import resumer
from resumer.checkpoint import check
from resumer.checkpoint.reader import Checkpoint
from resumer.cpython import garbage
from resumer.rundir.layout import RunDir
from resumer.training.base.component import SavedState
from resumer.training.base.loader import CheckpointLoader
from resumer.training.base.position import LoopPosition
from resumer.training.checks.step_log import StepLog
from resumer.training.components.object_capture import capture_objects

folder, repeats = Path(sys.argv[1]), int(sys.argv[3])
run = resumer.start(0, run_dir=folder / "run", every="never", keep=1)
run.ignore("began", "work", "arguments", "figures")  # Or a restore would put back those of the save.
Transition = collections.namedtuple("Transition", "state action reward following done")


def seconds(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def finding():
    """A model of 32 layers, beside a dataset of a million rows."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "vocab_size": 1000}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=32, **sizes)).to(
        run.device
    )
    optimizer = torch.optim.AdamW(model.parameters())
    loader = DataLoader([{"text": str(number), "label": number} for number in range(10**6)], 8)
    state, watch = run._state, run._loop.checkpointer.watch
    capture = functools.partial(capture_objects, state.changes, at_end=False, hash_all=False)
    times = collections.defaultdict(list)

    def step():
        tokens = torch.randint(1000, (2, 32), device=run.device)
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()

    log = next(observer for observer in run._loop.observers if isinstance(observer, StepLog))

    def fingerprint(batch):
        log.iteration_begins(LoopPosition(0), batch)
        log.any_optimizer_stepped(optimizer)
        log.iteration_ended(LoopPosition(0))

    for batch in run.batches(loader):
        times["step"].append(seconds(step))
        times["fingerprints"].append(seconds(fingerprint, batch))

        with garbage.paused():
            named = seconds(state.tracked.capture, state.tracked.all.values())
            times["finding"].append(seconds(capture) - named)
        times["watching"].append(
            sum(seconds(watch.iteration_ended, LoopPosition(each)) for each in range(4)) / 4
        )
        if run.step == 4 * repeats:
            break
    return {name: statistics.median(each) for name, each in times.items()}


@garbage.paused()
def pickled(buffer):
    with (folder / "buffer.pickle").open("wb") as file:
        pickle.dump(buffer, file, protocol=5)
        file.flush()
        os.fsync(file.fileno())


@garbage.paused()
def unpickled():
    return pickle.loads((folder / "buffer.pickle").read_bytes())


def restored():
    checkpointer = run._loop.checkpointer
    newest = check.candidates(run.dir / "checkpoints")[0]
    loader = CheckpointLoader(Checkpoint(newest, newest.manifest()), checkpointer.group)
    saved = SavedState(loader, RunDir(run.dir), checkpointer.reporter, [])
    checkpointer.state.objects.restore(saved)


def buffer_of(count):
    buffer, random = collections.deque(maxlen=count), np.random.default_rng(0)
    for _ in run.steps(1):
        states = [each.copy() for each in random.random((count + 1, 4), np.float32)]
        buffer.extend(Transition(states[n], n % 2, n / 7, states[n + 1], n % 50 == 0) for n in range(count))
        del states
    figures = {"save": seconds(run.save), "pickle.dump": seconds(pickled, buffer)}
    figures["pickle.load"] = seconds(unpickled)
    buffer.clear()
    figures["restore"] = seconds(restored)
    assert len(buffer) == count
    return figures


figures = {**finding(), "buffers": {count: buffer_of(count) for count in (200_000, 2_000_000)}}
(folder / "figures.json").write_text(json.dumps({**figures, "device": run.device.type}))
