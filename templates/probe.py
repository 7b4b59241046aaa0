"""The job of `resumer doctor --probe`: train nothing until it is stopped, and end once it has been resumed."""

import json
import platform
import time

import torch
import torch.distributed as dist

import resumer
from resumer.training.coordination import wire

run = resumer.start(seed=0)
versions = wire.all_gather(f"Python {platform.python_version()} and torch {torch.__version__}", run.device)
if len(set(versions)) > 1:
    raise SystemExit(f"the nodes have different environments: {sorted(set(versions))}")
if run.rank == 0:
    (run.dir / "probe.json").write_text(json.dumps(versions[0]))

run.track_per_rank(ballast=torch.rand(16 * 1024**2))
for _ in run.steps(run.step + 1 if run.resumed else 1200):
    dist.all_reduce(torch.ones(1, device=run.device))
    time.sleep(0.1)
