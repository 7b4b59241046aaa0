"""A Lightning fit with every kind of state in it. The variable CASE holds the switches."""

import json
import os
import runpy
from pathlib import Path

import lightning
import torch
import torchmetrics
from lightning.pytorch import callbacks
from torch.utils.data import DataLoader
from toy import Net, Samples, Stream, digest

import resumer

CASE = json.loads(os.environ["CASE"])
option = CASE.get


class Learner(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.mean, self.scale = Net(), torchmetrics.MeanMetric(), 1.0
        self.automatic_optimization = not option("manual")

    def training_step(self, batch, batch_idx):
        x = batch["a"][0] + batch["b"][0].mean() if option("combined") else batch[0]
        loss = (self.net(x) - x).pow(2).mean() * self.scale * (1 + batch_idx / 10)
        self.mean.update(loss.detach())
        self.log("train_loss", loss, on_epoch=True, sync_dist=True, batch_size=len(x))
        if not option("manual"):
            return loss
        for optimizer in self.optimizers():
            optimizer.zero_grad()
        self.manual_backward(loss)
        for optimizer in self.optimizers():
            optimizer.step()

    def on_train_epoch_end(self):
        self.scale += (
            self.trainer.callback_metrics["train_loss_epoch"].item() / 10 + self.mean.compute().item() / 10
        )
        self.mean.reset()

    def validation_step(self, batch):
        self.log("val_loss", (self.net(batch[0]) - batch[0]).pow(2).mean(), sync_dist=True)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["scale"] = self.scale

    def on_load_checkpoint(self, checkpoint):
        self.scale = checkpoint["scale"]

    def configure_optimizers(self):
        if option("manual"):
            rest = [*self.net.middle.parameters(), *self.net.last.parameters()]
            return [
                torch.optim.AdamW(self.net.first.parameters(), 0.01),
                torch.optim.SGD(rest, 0.01, momentum=0.9),
            ]
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        if option("plateau"):
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]


class Counter(lightning.Callback):
    def __init__(self, ours):
        self.ours, self.seen = ours, []
        self.faults = runpy.run_path(str(Path(__file__).with_name("faults.py")))["Faults"](CASE)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]

    def on_train_epoch_start(self, trainer, module):
        self.seen.append(["epoch", trainer.current_epoch, torch.rand(()).item()])

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.seen.append(["validated", trainer.global_step, trainer.callback_metrics["val_loss"].item()])

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.seen.append([trainer.current_epoch, batch_idx, trainer.global_step])
        if run := self.ours.run:
            self.faults.started(run)
            self.faults.before(run)
            self.faults.after(run)


lightning.seed_everything(0)
rank, devices = int(os.environ["RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
ours = resumer.lightning.Resumer(run_dir=None if option("passive") else option("run_dir"))
counter, others = Counter(ours), []
if option("average"):
    others.append(average := callbacks.WeightAveraging(use_buffers=False))
if option("early"):
    others.append(callbacks.EarlyStopping("val_loss", min_delta=10, patience=1))
if option("passive"):
    others.append(
        callbacks.ModelCheckpoint(option("run_dir"), "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
    )
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=devices,
    num_nodes=int(os.environ["WORLD_SIZE"]) // devices,
    logger=False,
    enable_checkpointing=bool(option("passive")),
    enable_progress_bar=option("progress_bar", False),
    enable_model_summary=False,
    callbacks=[counter, *others, *([] if option("without") else [ours])],
    **{"max_epochs": 3, **option("trainer", {})},
)
data = Stream(rank) if option("data") == "stream" else Samples()
workers = {"num_workers": option("workers", 0), "persistent_workers": option("persistent", False)}
loader = DataLoader(data, 4, shuffle=option("data") != "stream", **workers)
loader = {"a": loader, "b": DataLoader(Samples(), 7)} if option("combined") else loader
model = Learner()
trainer.fit(
    model, loader, DataLoader([Samples()[index] for index in range(21)], 7), ckpt_path=option("ckpt_path")
)
folder = ours.run.dir if ours.run else Path(option("run_dir"))
folder.mkdir(exist_ok=True)
(folder / f"final-{rank}").write_text(json.dumps([digest(model.state_dict(), model.scale), counter.seen]))
