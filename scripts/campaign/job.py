"""The job of the fault campaign: dropout, BatchNorm, augmenting workers, a schedule and frequent saves."""

import json
import os
import random
import time

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import resumer
from resumer.rundir import rollbacks
from resumer.rundir.layout import RunDir


class Noisy(Dataset):
    def __len__(self):
        return 600

    def __getitem__(self, index):
        return torch.sin(torch.arange(64.0) * index) + torch.randn(64) * random.random() + np.random.rand()


def is_due(kind):
    """PLANNED has, by step, the kind of divergence and the rank that has it.

    A passing fault comes until a rollback has answered it: a kill may wipe it out before that.
    """
    step = run.step + 1
    if json.loads(os.environ.get("PLANNED", "{}")).get(str(step)) != [kind, run.rank]:
        return False
    answered = any(
        each.back_to < step <= each.noticed_at for each in rollbacks.read(RunDir(run.dir)).rollbacks
    )
    return not answered or kind in ("NaN for ever", "poisoned batch")


run = resumer.start(seed=0)
layers = nn.Linear(64, 400), nn.BatchNorm1d(400), nn.Dropout(0.1), nn.Tanh(), nn.Linear(400, 64)
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
data = Noisy()
loader = DataLoader(data, sampler=DistributedSampler(data), batch_size=8, num_workers=1)
run.track(model=model, optimizer=optimizer, scheduler=scheduler)
for _ in run.epochs(int(os.environ["EPOCHS"])):
    for x in run.batches(loader):
        if is_due("poisoned batch"):
            x[0, 0] = float("inf")
        loss = (model(x) - x).pow(2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        if is_due("NaN once") or is_due("NaN for ever"):
            layers[0].weight.data[0, 0] = float("nan")
        if is_due("flipped bit"):
            layers[0].weight.data.view(torch.int32)[0, 0] ^= 1 << 20
        run.log(loss=loss)
        if os.path.exists(os.environ["BRAKE"]):  # so that the run outlasts its share of the faults
            time.sleep(0.1)
