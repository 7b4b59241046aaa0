"""One rank of the audit's benchmark: a transformer of 12 layers, and a dataset of a million rows."""

import json
import statistics
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import resumer

folder, repeats = Path(sys.argv[1]), int(sys.argv[3])
run = resumer.start(0, run_dir=folder / "run", every="never")
layer = nn.TransformerEncoderLayer(64, 4, batch_first=True)
model = nn.parallel.DistributedDataParallel(nn.TransformerEncoder(layer, 12).to(run.device))
optimizer = torch.optim.AdamW(model.parameters())
loader = DataLoader([{"text": str(number), "label": number} for number in range(10**6)], 8)
run.track(model=model, optimizer=optimizer)
run.ignore("seconds")
seconds = []
for _ in run.batches(loader):
    model(torch.randn(2, 4, 64, device=run.device)).sum().backward()
    optimizer.step()
    began = time.perf_counter()
    run._auditor.record(run._auditor.describe(loader, at_end=False))
    seconds.append(time.perf_counter() - began)
    if run.step == 10 * repeats:
        break
if run.rank == 0:
    figures = {"seconds": statistics.median(seconds), "device": run.device.type}
    (folder / "figures.json").write_text(json.dumps(figures))
