"""TensorBoard and Weights & Biases each show one run, however many attempts it takes."""

import torch
import wandb
from torch.utils.tensorboard import SummaryWriter

import resumer

run = resumer.start(seed=0)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.05)

# Steps after the checkpoint are done again: purge_step hides what a killed attempt logged for them.
board = SummaryWriter(run.dir / "tensorboard", purge_step=run.step)
# One id for all attempts. W&B ignores steps that it has seen, and an exact run repeats them exactly.
tracker = wandb.init(project="resumer", id=run.id, resume="allow", dir=run.dir)
try:
    for step in run.steps(40):
        x = torch.randn(32, 8)
        loss = (model(x) - x.sum(1, keepdim=True)).pow(2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        board.add_scalar("loss", loss.item(), step)
        tracker.log({"loss": loss.item()}, step=step)
finally:  # It runs on a stop too.
    board.close()
    tracker.finish()
