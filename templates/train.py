"""An ordinary DDP script. The lines with `run` are all that resumer asks for."""

import argparse

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import resumer


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()

    run = resumer.start(seed=0, deterministic=True)

    points = torch.randn(4096, 2)
    data = TensorDataset(points, (points.norm(dim=1) < 1.2).long())  # inside or outside a circle?
    loader = DataLoader(data, sampler=DistributedSampler(data), batch_size=32)
    network = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))
    model = DistributedDataParallel(network.to(run.device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    for epoch in run.epochs(args.epochs):
        for x, y in run.batches(loader):
            loss = nn.functional.cross_entropy(model(x.to(run.device)), y.to(run.device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(loss=loss)
        if run.rank == 0:
            print(f"epoch {epoch}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
