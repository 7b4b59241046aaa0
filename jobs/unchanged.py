"""A script with checkpoints of its own. It saves and leaves when it is told to stop."""

import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist

stop = torch.zeros(())
for number in (signal.SIGUSR1, signal.SIGTERM):  # the job's own signal, and the one that a preemption sends
    signal.signal(number, lambda *_: stop.fill_(1))

dist.init_process_group("gloo")
file = Path(os.environ.get("CHECKPOINT", "runs/unchanged.pt"))
state = torch.load(file) if file.exists() else {"step": 0, "weight": torch.zeros(())}
while state["step"] < 2000:
    state["weight"] += 0.01 * (torch.randn(()) + 3 - state["weight"])
    state["step"] += 1
    dist.all_reduce(agreed := stop.clone())
    if agreed:
        break
if dist.get_rank() == 0:
    torch.save(state, file)
    print(f"step {state['step']}: weight {state['weight']:.2f}")
