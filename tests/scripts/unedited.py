"""A script that knows nothing of resumer. It has checkpoints of its own, and goes on from them."""

import hashlib
import io
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def train(model, optimizer, loader, epoch, seen):
    for number, (x, y) in enumerate(loader):
        optimizer.zero_grad()
        (model(x) - y / (1 + seen / 99)).square().mean().backward()
        optimizer.step()
        seen += len(x)
        mark = Path(f"paused-{epoch}-{number}-{dist.get_rank()}")
        if f"{epoch}.{number}" in os.environ.get("STOPS", "").split() and not mark.exists():
            io.FileIO(mark, "w").close()
            os.kill(os.getpid(), 10)
        while epoch == 1 and Path("hold").exists() and not mark.exists():
            io.FileIO(mark, "w").close()
            time.sleep(0.5)
    return seen


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    data = TensorDataset(
        torch.randn(int(os.environ.get("ROWS", "48")), 4), torch.randn(int(os.environ.get("ROWS", "48")), 1)
    )
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
    model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    loader = DataLoader(data, 4, sampler=(sampler := DistributedSampler(data)))
    first, seen = 0, 0
    if os.path.exists("own.pt"):
        weights, first = torch.load("own.pt")
        model.load_state_dict(weights)
    for epoch in range(first, 3):
        sampler.set_epoch(epoch)
        seen = train(model, optimizer, loader, epoch, seen)
        if dist.get_rank() == 0:
            torch.save((model.state_dict(), epoch + 1), "own.pt")
        print("epochs in this process:", epoch + 1 - first)
    if dist.get_rank() == 0:
        digest = hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in model.parameters()))
        Path("result").write_text(digest.hexdigest())


if __name__ == "__main__":
    main()
