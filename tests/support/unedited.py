"""Run a script that knows nothing of resumer with plain Python, and then ported and disturbed, and compare."""

import functools
import json
import re
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

from resumer.control.status import Status, status_of
from resumer.porting import edit, source
from resumer.rundir.layout import RunDir
from tests.support import ranks

# It lies in a folder named site-packages, so that it is none of the script's code.
HELPERS = """
import hashlib, io, json, os, signal
import torch

def tick(*place):
    '''Print the place, and send this process the signal that the plan has for it, once.'''
    name = ".".join(map(str, place))
    print("tick", name)
    wanted = json.loads(os.environ["PLAN"]).get(name)
    mark = os.path.join(os.environ["MARKS"], f"{name}-{os.environ['RANK']}")
    if wanted and not os.path.exists(mark):
        io.FileIO(mark, "w").close()  # Unlike `open`, this is not taken back.
        os.kill(os.getpid(), signal.Signals["SIG" + wanted])

def signals_sent():
    return len(os.listdir(os.environ["MARKS"]))

def digest(model):
    weights = b"".join(weight.detach().numpy().tobytes() for weight in model.parameters())
    return hashlib.sha256(weights).hexdigest()[:12]

def result(*things):
    print("result", *(digest(one) if isinstance(one, torch.nn.Module) else one for one in things), flush=True)
"""

PREAMBLE = """\
import copy, itertools, json, os, random, signal, sys, tempfile, time
os.chdir(os.path.dirname(__file__)); sys.path.append(os.environ["HELPERS"])
# START
import numpy as np, torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from helpers import digest, result, signals_sent, tick
torch.manual_seed(0); random.seed(0); np.random.seed(0)

def network(width=8):
    model = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Dropout(0.1), nn.Linear(width, width), nn.Linear(width, 1))
    return model, torch.optim.Adam(model.parameters(), 0.01)

def batches(rows=12):
    return DataLoader(torch.randn(rows, 4), 4, shuffle=True)

def train(model, optimizer, x):
    loss = (model(x) - 1).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()

"""

START = (
    "__import__('builtins').exec(os.environ.get('SABOTAGE', '')); "
    "from resumer.porting import loaders as _loaders; _loaders.install(lambda: True); import resumer; "
    "resumer.start(reseed=False, join_group=False, run_dir='run', every='3 steps', allow_changes=['args'])"
)


@dataclass
class Outcome:
    results: list
    files: dict
    """The text of each file under out/, and None for one of weights."""
    ticks: list
    log: str
    status: Status | None

    def ends_as(self, other):
        return (self.results, self.files) == (other.results, other.files)


def write(folder, text, *, is_ported, count=1, args=()):
    """Write the script, with the edit of `port: true` if it `is_ported`."""
    for name in ("out", "marks", "site-packages"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / "site-packages/helpers.py").write_text(HELPERS)
    script = folder / "train.py"
    script.write_text(PREAMBLE + textwrap.dedent(text))
    if is_ported:
        read = source.read.__wrapped__(str(script))
        roles = roles_in(text, count, tuple(args))
        by_statement = {one: roles[one.node.lineno] for one in read.statements if one.node.lineno in roles}
        script.write_text(edit.edited(read, by_statement).replace("# START", START))
    return script


@functools.cache
def roles_in(text, count=1, args=()):
    """Watch the whole script in a folder of its own, and return the role of each loop that is chosen, by its line."""
    with tempfile.TemporaryDirectory() as name:
        script = write(folder := Path(name), text, is_ported=False)
        script.write_text(script.read_text().replace("# START", "import tests.support.watching"))
        result = ranks.launch(script, count, args=args, env=environment(folder, {}))
    return {int(line): role for line, role in re.findall(r"(?m)^role (\d+) (\w+)$", result.logs[0])}


def environment(folder, plan):
    return {
        "PLAN": json.dumps(plan),
        "MARKS": str(folder / "marks"),
        "HELPERS": str(folder / "site-packages"),
    }


def run(folder, text, plan=None, count=1, args=(), **env):
    """Run it to its end: with no plan under plain Python, and otherwise ported, with a signal at each place."""
    script = write(folder, text, is_ported=plan is not None, count=count, args=args)
    env |= environment(folder, plan or {})
    attempts = ranks.until_done(script, count, case={}, env=env, args=args)
    files = (path for path in (folder / "out").rglob("*") if path.is_file())
    return Outcome(
        results=re.findall(r"(?m)^result (.*)$", "".join(attempt.log for attempt in attempts)),
        files={
            str(path.relative_to(folder)): None if path.suffix == ".pt" else path.read_text()
            for path in files
        },
        ticks=re.findall(r"(?m)^tick (.*)$", "".join(attempt.logs[0] for attempt in attempts)),
        log="".join(attempt.log for attempt in attempts),
        status=None if plan is None else status_of(RunDir(folder / "run")),
    )


def both(folder, text, plan, count=1, **env):
    """Return the reference and the disturbed run. From three ranks on, the reference is an undisturbed ported run."""
    plain = run(folder / "plain", text, None if count < 3 else {}, count)
    assert plain.results and set(plan) <= set(plain.ticks), plain.log
    return plain, run(folder / "disturbed", text, plan, count, **env)


def assert_as_plain(folder, text, plan, count=1):
    """It ends with the result and the files of the reference, is called exact, and raises no alarm."""
    plain, disturbed = both(folder, text, plan, count)
    assert (disturbed.results[-count:], disturbed.files) == (plain.results, plain.files), disturbed.log
    assert (disturbed.status.state, disturbed.status.exact) == ("completed", True), disturbed.log
    assert "resumer: warning" not in disturbed.log, disturbed.log
    return plain, disturbed
