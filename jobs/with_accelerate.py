"""The character model under Accelerate: prepared objects need nothing more, and go to `run.batches` as they are."""

import torch
from accelerate import Accelerator
from char_gpt import CharGPT, Windows
from torch.utils.data import DataLoader

import resumer

run = resumer.start(seed=0)
accelerator = Accelerator(cpu=run.device.type == "cpu", gradient_accumulation_steps=2)
model = CharGPT()
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.995)
loader = DataLoader(Windows(8_000), batch_size=12, shuffle=True)
model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)

for _ in run.epochs(3):
    for x, y in run.batches(loader):
        with accelerator.accumulate(model):
            loss = torch.nn.functional.cross_entropy(model(x).transpose(1, 2), y)
            accelerator.backward(loss)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        run.log(loss=loss)
