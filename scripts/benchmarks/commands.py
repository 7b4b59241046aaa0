"""How long commands take, and how much later than under bare torchrun the first step begins."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.launch import TORCHRUN, environment

from resumer.rundir.layout import RunDir
from resumer.rundir.records import Attempt, Progress, Saved, Submission

SCRIPT = """\
import os, time, torch
if "RESUMER_ATTEMPT" in os.environ:
    import resumer
    run = resumer.start(0)
else:
    run = torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.AdamW(model.parameters())
if run:
    run.track(model=model, optimizer=optimizer)
for _ in run.steps(1) if run else range(1):
    if os.environ["RANK"] == "0":
        open("first-step", "w").write(str(time.time()))
"""


def make_run(path, attempts=1, steps=0):
    (run := RunDir(path)).create(path.name)
    run.write_submission(Submission("s", "t", "local", 1.0))
    run.write_saved(Saved(9, 8.0, 1, 1.0, 100))
    for number in range(1, attempts + 1):
        (attempt := run.attempt(number)).path.mkdir(parents=True)
        action = "complete" if number == attempts else "requeue"
        attempt.write_record(
            Attempt(number, "s", 1.0, 2.0, 4, ended=9.0, end_step=9, reason="completed", action=action)
        )
        attempt.write_progress(Progress(0, 9, 4, 8.0, 3.0, values={"loss": 1.0}, trend=[0.5] * 40))
    run.metrics.write_text("".join(f'{{"step": {step}, "loss": 1.0}}\n' for step in range(steps)))
    return run


def measure(folder, repeats):
    env = environment(folder)
    resumer = str(Path(sys.executable).with_name("resumer"))

    def call(*command):
        began = time.time()
        subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True)
        return time.time() - began

    def median(*args):
        return statistics.median(call(resumer, *args) for _ in range(2 * repeats + 1))

    (folder / "train.py").write_text(SCRIPT)
    (folder / "job.yaml").write_text("script: train.py\nprocs_per_node: 2\n")
    ours, bare = [], []
    for _ in range(repeats):
        call(resumer, "submit", "job.yaml", "--local", "--fresh")
        ours.append(
            float((folder / "first-step").read_text()) - RunDir(folder / "runs/job").last_record().started
        )
        began = time.time()
        call(*TORCHRUN, "--nproc-per-node=2", "train.py")
        bare.append(float((folder / "first-step").read_text()) - began)
    figures = {
        "start: resumer": statistics.median(ours),
        "start: torchrun": statistics.median(bare),
        "--help": median("--help"),
        "submit --dry-run": median("submit", "job.yaml", "--dry-run"),
        "status": median("status", "runs/job"),
        "status, 1,000 attempts and a million steps": median(
            "status", str(make_run(folder / "long", 1000, 10**6).path)
        ),
    }
    runs = [make_run(folder / "many" / f"run-{number}") for number in range(1000)]
    (folder / "resumer/runs.jsonl").write_text(
        "".join(json.dumps({"path": str(run.path)}) + "\n" for run in runs)
    )
    os.sync()
    return figures | {"status of 1,000 runs": median("status")}
