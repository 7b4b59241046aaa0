"""The character model under FSDP2. Each rank saves its own shards, and nothing is gathered."""

import argparse

import torch
from char_gpt import CharGPT, Windows
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import resumer

parser = argparse.ArgumentParser()
parser.add_argument("--replicas", type=int, default=1)
replicas = parser.parse_args().replicas

run = resumer.start(seed=0)
shape = (replicas, run.world_size // replicas)
mesh = init_device_mesh(run.device.type, shape, mesh_dim_names=("replicate", "shard"))
model = CharGPT().to(run.device)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh if replicas > 1 else mesh["shard"])
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
data = Windows(8_000)
loader = DataLoader(data, sampler=DistributedSampler(data), batch_size=12)

for _ in run.epochs(2):
    for x, y in run.batches(loader):
        loss = torch.nn.functional.cross_entropy(model(x.to(run.device)).transpose(1, 2), y.to(run.device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.log(loss=loss)
