"""Measure the time from the end of one epoch to the first batch of the next, for a model of 12 layers."""

import json
import os
import statistics
import sys
import time

import torch

import resumer

EPOCHS = 200


def median_gap(epochs, batches):
    model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 12)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 50)
    loader = torch.utils.data.DataLoader(torch.randn(8, 4, 32), 4, shuffle=True)
    gaps = []
    ended = time.perf_counter()
    for _ in epochs(EPOCHS):
        model.train()
        for number, batch in enumerate(batches(loader)):
            if number == 0:
                gaps.append(time.perf_counter() - ended)
            optimizer.zero_grad()
            model(batch).mean().backward()
            optimizer.step()
        scheduler.step()
        model.eval()
        ended = time.perf_counter()
    return statistics.median(gaps)


os.chdir(sys.argv[1])
torch.set_num_threads(1)
plain = median_gap(range, iter)
run = resumer.start(reseed=False, join_group=False, run_dir="run")
print(json.dumps({"plain": plain, "ours": median_gap(run.epochs, run.batches)}))
