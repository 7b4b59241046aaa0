"""The character model on a fixed number of logical ranks, and any number of processes."""

import torch
from char_gpt import CharGPT, Windows
from torch.utils.data import DataLoader, DistributedSampler

import resumer

run = resumer.start(seed=0)
model = CharGPT().to(run.device)
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
data = Windows(40_000)
loader = DataLoader(data, sampler=DistributedSampler(data), batch_size=4)  # of one logical rank

for _ in run.epochs(2):
    for shares in run.batches(loader, elastic=True):
        optimizer.zero_grad()
        for x, y in shares:
            loss = torch.nn.functional.cross_entropy(
                model(x.to(run.device)).transpose(1, 2), y.to(run.device)
            )
            loss.backward()
            run.log(loss=loss)
        optimizer.step()
