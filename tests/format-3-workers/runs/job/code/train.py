"""DDP, with one loader whose workers persist and one whose workers start again in each pass."""

import random; import resumer

import numpy as np
import torch
from common import RANK, Noisy, hold, network, write_result
from torch.utils.data import DataLoader, DistributedSampler

torch.distributed.init_process_group("gloo")
torch.manual_seed(RANK)
random.seed(RANK)
np.random.seed(RANK)
model = torch.nn.parallel.DistributedDataParallel(network())
optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 18)
sampler = DistributedSampler(Noisy())
loader = DataLoader(Noisy(), 2, sampler=sampler, num_workers=2, persistent_workers=True)
validation = DataLoader(Noisy(), 18, num_workers=1)
history = []

for epoch in resumer.ported.epochs(range(3)):
    sampler.set_epoch(epoch)
    model.train()
    total = 0.0
    for index, batch in enumerate(resumer.ported.batches(loader)):
        loss = (model(batch) - batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        total += loss.item()
        if (epoch, index) == (1, 1):
            hold()
    model.eval()
    with torch.no_grad():
        history.append((total, sum(model(batch).sum().item() for batch in validation)))
write_result(model.parameters(), history)
