"""Run a few lines of training code undisturbed and with stops, and compare results and claims."""

import textwrap
from dataclasses import dataclass
from pathlib import Path

from resumer.control.status import Status, status_of
from resumer.rundir.layout import RunDir
from tests.support import ranks

STOPS = (2, 6, 8, 10, 14)

PREAMBLE = """\
import collections, copy, dataclasses, hashlib, io, itertools, json, os, random, signal, sys, time
import numpy as np, torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset
import resumer
os.chdir(os.path.dirname(__file__))
exec(os.environ.get("SABOTAGE", ""))

def batches(rows=16, **options):
    return DataLoader(TensorDataset(torch.randn(rows, 4), torch.randn(rows, 1)), 4, shuffle=True, **options)

def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 1))

def start(wrap=DDP, **options):
    run = resumer.start(0, run_dir="run", **options)
    model = wrap(network())
    return run, model, torch.optim.AdamW(model.parameters(), 0.01), batches()

def disturb(run):
    for name, number in (("STOPS", signal.SIGUSR1), ("KILLS", signal.SIGKILL)):
        mark = f"{name}-{run.step + 1}-{run.rank}"
        if run.step + 1 in json.loads(os.environ.get(name, "[]")) and not os.path.exists(mark):
            io.FileIO(mark, "w").close()  # Unlike `open`, this is not taken back.
            if number == signal.SIGKILL: torch.distributed.barrier()
            os.kill(os.getpid(), number)

def train(run, model, optimizer, x, y):
    loss = (model(x) - y).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    disturb(run)
    return loss.item()

def result(model, *more):
    weights = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters())
    digest = hashlib.sha256(b"".join(each.detach().cpu().numpy().tobytes() for each in weights))
    with open(f"result-{os.environ['RANK']}", "w") as file:
        file.write(f"{digest.hexdigest()[:12]} {more}")

"""


@dataclass
class Outcome:
    results: dict
    status: Status
    logs: list
    """Of all ranks, one per attempt."""

    @property
    def unrestored(self):
        return "\n".join(self.status.progress.unrestored)


def write(folder, text):
    folder.mkdir(parents=True, exist_ok=True)
    (script := folder / "train.py").write_text(PREAMBLE + textwrap.dedent(text))
    return script


def status(folder):
    return status_of(RunDir(Path(folder, "run")))


def run(folder, text, count=3, stops=(), kills=(), **env):
    env = {"STOPS": str(list(stops)), "KILLS": str(list(kills)), **env}
    attempts = ranks.until_done(write(folder, text), count, case={}, env=env)
    results = {path.name: path.read_text() for path in folder.glob("result-*")}
    assert results, attempts[-1]
    return Outcome(results, status(folder), [each.log for each in attempts])


def both(folder, text, count=3, stops=STOPS, kills=(), **env):
    calm, stopped = (
        run(folder / "calm", text, count, **env),
        run(folder / "stopped", text, count, stops, kills, **env),
    )
    assert len(stopped.logs) > 1, "it was never interrupted"
    return calm, stopped


def assert_exact(folder, text, count=3, stops=STOPS, **more):
    """It ends as the undisturbed run does, is called exact, and raises no alarm."""
    calm, stopped = both(folder, text, count, stops, **more)
    assert (stopped.status.state, stopped.status.exact) == ("completed", True), stopped.status.progress
    assert stopped.results == calm.results
    assert "resumer: warning" not in "".join(calm.logs + stopped.logs)
    return stopped


def assert_differs_without(mechanism, folder, text, count=3, stops=STOPS):
    """`mechanism` is code that turns it off."""
    calm, stopped = both(folder, text, count, stops, SABOTAGE=mechanism)
    assert stopped.results != calm.results


def assert_named(folder, text, *words, count=3, stops=STOPS, **more):
    """It ends differently from the undisturbed run, is not called exact, and the words say why."""
    calm, stopped = both(folder, text, count, stops, **more)
    assert stopped.results != calm.results
    assert stopped.status.exact is not True
    for word in words:
        assert word in stopped.unrestored
    return calm, stopped


def script(*parts):
    """Each part may be indented by itself."""
    return "\n".join(map(textwrap.dedent, parts))
