"""The job of the fault campaign: dropout, BatchNorm, augmenting workers, a schedule and frequent saves."""

import os
import random
import time

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import resumer


class Noisy(Dataset):
    def __len__(self):
        return 600

    def __getitem__(self, index):
        return torch.sin(torch.arange(64.0) * index) + torch.randn(64) * random.random() + np.random.rand()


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
        loss = (model(x) - x).pow(2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        run.log(loss=loss)
        if os.path.exists(os.environ["BRAKE"]):  # so that the run outlasts its share of the faults
            time.sleep(0.1)
