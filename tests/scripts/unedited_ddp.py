"""DDP as people write it for any launcher. It knows nothing of resumer, and waits in one step if it is told to."""

import argparse
import hashlib
import io
import os
import sys
import time

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--out", default="out")
parser.add_argument("--url", default="env://")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--prepare", action="store_true")
args = parser.parse_args()
if args.prepare:
    with open("rows.txt", "w") as file:
        file.write("48")
    sys.exit()

rank = int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID", 0))
size = int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_STEP_NUM_TASKS", 1))
torch.set_num_threads(1)
torch.manual_seed(args.seed)
model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1))
if size > 1:
    dist.init_process_group("gloo", init_method=args.url, rank=rank, world_size=size)
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
data = torch.randn(48, 8)
sampler = torch.utils.data.DistributedSampler(data, size, rank)
loader = torch.utils.data.DataLoader(data, 12 // size, sampler=sampler)
os.makedirs(args.out, exist_ok=True)


def hold():
    """Wait for the file `release`. FileIO is not taken back, and a listing gets past a client's cache."""
    io.FileIO(f"marks/holding-{rank}", "w").write(b"%d" % os.getpid())
    while "release" not in os.listdir("marks"):
        time.sleep(0.1)


for epoch in range(3):
    sampler.set_epoch(epoch)
    for number, x in enumerate(loader):
        if (epoch, number) == (1, 1) and os.path.isdir("marks"):
            hold()
        loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0:
            print("step", epoch, number)
            with open(f"{args.out}/log", "a") as log:
                print(epoch, number, loss.item(), file=log)
if rank == 0:
    with open(f"{args.out}/weights", "w") as file:
        file.write(
            hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters())).hexdigest()
        )
if size > 1:
    dist.destroy_process_group()
