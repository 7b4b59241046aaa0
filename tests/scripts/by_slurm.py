"""A script that knows nothing of resumer or torchrun. It expects `srun` to start one task for each rank."""

import hashlib
import os
import socket
import subprocess
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

rank, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
hosts = subprocess.check_output(
    ["scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]], text=True
)
os.environ.update(MASTER_ADDR=hosts.split()[0], MASTER_PORT="29517")
dist.init_process_group("gloo", rank=rank, world_size=size)
print("task", rank, "of", size, "is number", os.environ["SLURM_LOCALID"], "on", socket.gethostname())

torch.manual_seed(0)
data = TensorDataset(torch.randn(2400, 4), torch.randn(2400, 1))
net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
sampler = DistributedSampler(data, size, rank)
loader = DataLoader(data, 4, sampler=sampler)
torch.manual_seed(rank)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        (model(x) - y).square().mean().backward()
        optimizer.step()
        time.sleep(0.5 * os.path.exists("brake"))
digest = hashlib.sha256(b"".join(weight.detach().numpy().tobytes() for weight in model.parameters()))
Path(f"result-{rank}").write_text(digest.hexdigest())
