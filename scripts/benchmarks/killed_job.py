"""The job that the recovery benchmark kills: under resumer, or under bare torchrun with `async_save`."""

import io
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import resumer

STEPS, SAVE_EVERY = int(os.environ["STEPS"]), int(os.environ.get("SAVE_EVERY", 0))
run = resumer.start(0) if "RESUMER_ATTEMPT" in os.environ else None
if not run:  # torchrun's store outlasts a restart, and still has the addresses of the ranks before.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
model = torch.nn.parallel.DistributedDataParallel(
    torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4)))
)
optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)


def plain_steps():
    group, saving, done = dist.new_group(backend="gloo"), None, sorted(Path().glob("saved-*/.metadata"))
    first = int(done[-1].parent.name[6:]) if done else 0
    if first:
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()  # It makes the state that is loaded into.
        dcp.load(state := state_dicts(), checkpoint_id=done[-1].parent)
        optimizer.load_state_dict(state["optimizer"])
    for step in range(first, STEPS):
        if step > first and step % SAVE_EVERY == 0:
            if saving:
                saving.result()
            saving = dcp.async_save(state_dicts(), checkpoint_id=f"saved-{step:09}", process_group=group)
        yield step
    if saving:
        saving.result()


def state_dicts():
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


if run:
    run.track(model=model, optimizer=optimizer)
# Unlike with `open`, resumer does not take these lines back.
with io.TextIOWrapper(io.FileIO(f"steps-{dist.get_rank()}", "a"), line_buffering=True) as file:
    for step in run.steps(STEPS) if run else plain_steps():
        print(os.getpid(), step, time.time(), file=file)
        optimizer.zero_grad()
        model(torch.randn(256, 1024)).square().mean().backward()
        optimizer.step()
