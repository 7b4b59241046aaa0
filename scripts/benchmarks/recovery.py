"""What random kills cost a job under resumer with the memory tier, and under torchrun's restarts with `async_save`."""

import itertools
import math
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.launch import TORCHRUN, environment

from resumer.rundir.layout import RunDir

KILLS = 10
JOB = "script: killed_job.py\nprocs_per_node: 2\nretries: 20\ncheckpoint: {memory: auto}\n"


class Step(NamedTuple):
    process: int
    number: int
    began: float


def steps(folder, rank=0):
    lines = (
        (folder / f"steps-{rank}").read_text().split("\n")[:-1] if (folder / f"steps-{rank}").exists() else []
    )
    return [Step(int(a), int(b), float(c)) for a, b, c in map(str.split, lines)]


def train(folder, count, kill_at=(), save_every=0):
    """With `save_every` it is the peer. Returns the steps, and the times of the kills."""
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("killed_job.py"), folder)
    (folder / "job.yaml").write_text(JOB)
    peer = [*TORCHRUN, "--nproc-per-node=2", "--max-restarts=20", "killed_job.py"]
    command = peer if save_every else [sys.executable, "-m", "resumer", "submit", "job.yaml", "--local"]
    env, kills, victim = environment(folder) | {"STEPS": str(count), "SAVE_EVERY": str(save_every)}, [], None
    with (folder / "log").open("w") as log:
        job = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
    for number, step in enumerate(kill_at):
        while not (
            (seen := steps(folder, number % 2))
            and seen[-1].number >= step
            and seen[-1].began > max(kills, default=0) + 0.2
            and seen[-1].process != victim
        ):
            if job.poll() is not None:
                sys.exit((folder / "log").read_text()[-3000:])
            time.sleep(0.2)
        os.kill(victim := seen[-1].process, signal.SIGKILL)
        kills.append(time.time())
    if job.wait():
        sys.exit((folder / "log").read_text()[-3000:])
    return steps(folder), kills


def lengths(found):
    return [b.began - a.began for a, b in itertools.pairwise(found) if a.process == b.process]


def lost(found):
    """All time from the first step to the last that did not go into a usual step which lasted."""
    return found[-1].began - found[0].began - found[-1].number * statistics.median(lengths(found))


def to_next_step(found, kills):
    starts = [b.began for a, b in itertools.pairwise(found) if a.process != b.process]
    return statistics.median(min(start for start in starts if start > kill) - kill for kill in kills)


def memory_share(found, run):
    """How much longer than the other steps those around a save to memory took, as a share of all."""
    events = (event for number in run.attempt_numbers() for event in run.attempt(number).events())
    near = {event["step"] + n for event in events if event["event"] == "blocked" for n in range(-2, 3)}
    # An attempt's first steps are slow for other reasons.
    timed = [
        (a.number in near, b.began - a.began)
        for early, a, b in zip(found, found[5:], found[6:], strict=False)
        if early.process == b.process
    ]
    usual = statistics.mean(seconds for saving, seconds in timed if not saving)
    return sum(seconds - usual for saving, seconds in timed if saving) / sum(seconds for _, seconds in timed)


def measure(folder, seconds):
    calm = train(folder / "calm", 60, save_every=10**9)[0]
    step = statistics.median(lengths(calm))
    cost = max((lost(train(folder / "saving", 61, save_every=10)[0]) - lost(calm)) / 5, 0.01)
    count = round(seconds / step)
    every = max(1, round(math.sqrt(2 * cost * seconds / KILLS) / step))  # Young's rule
    kill_at = sorted(random.Random(0).sample(range(5, count - 20), KILLS))
    ours, theirs = train(folder / "ours", count, kill_at), train(folder / "peer", count, kill_at, every)
    figures = {"seconds": seconds, "step": step, "interval": every * step}
    figures["share"] = memory_share(ours[0], RunDir(folder / "ours/runs/job"))
    for name, (found, kills) in {"resumer": ours, "peer": theirs}.items():
        figures |= {f"lost: {name}": lost(found), f"restart: {name}": to_next_step(found, kills)}
    return figures
