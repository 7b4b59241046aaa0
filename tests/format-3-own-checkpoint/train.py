"""DDP with loader workers. The script saves a checkpoint after each epoch, and loads it when it starts."""

import os
import random

import numpy as np
import torch
from common import RANK, Noisy, hold, network, write_result
from torch.utils.data import DataLoader, DistributedSampler


def train_one_epoch(model, optimizer, loader, epoch):
    total = 0.0
    for index, batch in enumerate(loader):
        loss = (model(batch) - batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
        if (epoch, index) == (1, 1):
            hold()
    return total


def main():
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(RANK)
    random.seed(RANK)
    np.random.seed(RANK)
    model = torch.nn.parallel.DistributedDataParallel(network())
    optimizer = torch.optim.Adamax(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    sampler = DistributedSampler(Noisy())
    loader = DataLoader(Noisy(), 2, sampler=sampler, num_workers=2)
    first_epoch, totals = 0, []
    if os.path.exists("last.pt"):
        saved = torch.load("last.pt")
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        first_epoch = saved["epoch"] + 1

    for epoch in range(first_epoch, 3):
        sampler.set_epoch(epoch)
        totals.append(train_one_epoch(model, optimizer, loader, epoch))
        scheduler.step()
        if RANK == 0:
            torch.save({"epoch": epoch, **{name: part.state_dict() for name, part in parts.items()}}, "last.pt")
    write_result(model.parameters(), totals)


if __name__ == "__main__":
    main()
