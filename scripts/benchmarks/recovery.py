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


def lengths(found, saves):
    """Of the steps around a save, and of the others. An attempt's first steps are slow for other reasons."""
    near, apart = {step + n for step in saves for n in range(-2, 5)}, {True: [], False: []}
    for early, a, b in zip(found, found[5:], found[6:], strict=False):
        if early.process == b.process:
            apart[a.number in near].append(b.began - a.began)
    return apart[True], apart[False]


def usual_step(found, saves):
    return statistics.mean(lengths(found, saves)[1])


def lost(found, saves):
    """All time from the first step to the last that did not go into a usual step which lasted."""
    return found[-1].began - found[0].began - found[-1].number * usual_step(found, saves)


def saving_seconds(found, saves):
    saving = lengths(found, saves)[0]
    return sum(saving) - len(saving) * usual_step(found, saves)


def to_next_step(found, kills):
    starts = [b.began for a, b in itertools.pairwise(found) if a.process != b.process]
    return statistics.median(min(start for start in starts if start > kill) - kill for kill in kills)


def steps_saved(run):
    events = (event for number in run.attempt_numbers() for event in run.attempt(number).events())
    return [event["step"] for event in events if event["event"] == "blocked"]


def measure(folder, seconds):
    trial, saves = train(folder / "trial", 195, save_every=15)[0], range(15, 195, 15)
    step, cost = usual_step(trial, saves), saving_seconds(trial, saves) / len(saves)
    count = round(seconds / step)
    every = max(10, round(math.sqrt(2 * max(cost, 0) * seconds / KILLS) / step))  # Young's rule
    kill_at = sorted(random.Random(0).sample(range(5, count - 20), KILLS))
    ours, theirs = train(folder / "ours", count, kill_at), train(folder / "peer", count, kill_at, every)
    saves = {"resumer": steps_saved(RunDir(folder / "ours/runs/job")), "peer": range(0, count, every)}
    figures = {"seconds": seconds, "step": step, "interval": every * step}
    figures["share"] = saving_seconds(ours[0], saves["resumer"]) / (ours[0][-1].began - ours[0][0].began)
    for name, (found, kills) in {"resumer": ours, "peer": theirs}.items():
        figures[f"lost: {name}"] = lost(found, saves[name])
        figures[f"saving: {name}"] = saving_seconds(found, saves[name])
        figures[f"redone: {name}"] = (len(found) - count) * usual_step(found, saves[name])
        figures[f"restart: {name}"] = to_next_step(found, kills)
    return figures
