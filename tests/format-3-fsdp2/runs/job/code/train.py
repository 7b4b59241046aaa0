"""FSDP2. The shards of the last layer are uneven, and one of them is empty."""

import random; import resumer

import numpy as np
import torch
from common import RANK, Noisy, hold, network, write_result
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

torch.distributed.init_process_group("gloo")
torch.manual_seed(RANK)
random.seed(RANK)
np.random.seed(RANK)
mesh = init_device_mesh("cpu", (3,))
model = network()
fully_shard(model[0], mesh=mesh)
fully_shard(model, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.95**step)
sampler = DistributedSampler(Noisy())
loader = DataLoader(Noisy(), 2, sampler=sampler)
losses = []

for epoch in resumer.ported.epochs(range(3)):
    sampler.set_epoch(epoch)
    for index, batch in enumerate(resumer.ported.batches(loader)):
        loss = (model(batch) - batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses.append(loss.item())
        if (epoch, index) == (1, 1):
            hold()
write_result([parameter.full_tensor() for parameter in model.parameters()], losses)
