"""A Lightning fit with a scheduler, validation, a logger and Lightning's own checkpoints."""

import lightning
import torch
from common import Noisy, hold, network, write_result
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader


class Learner(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()
        self.history = []

    def training_step(self, batch, index):
        loss = (self.net(batch) - batch).square().mean()
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def on_train_batch_end(self, outputs, batch, index):
        if (self.current_epoch, index) == (1, 1):
            hold()

    def validation_step(self, batch):
        self.log("error", (self.net(batch) - batch).square().mean(), sync_dist=True)

    def on_train_epoch_end(self):
        self.history.append([self.trainer.callback_metrics[name].item() for name in ("loss_epoch", "error")])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01, fused=True)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]


lightning.seed_everything(0)
model = Learner()
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=3,
    max_epochs=3,
    logger=CSVLogger("logs"),
    log_every_n_steps=2,
    callbacks=[EarlyStopping("error"), ModelCheckpoint(monitor="error")],
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(model, DataLoader(Noisy(), 2, shuffle=True), DataLoader(Noisy(), 6))
write_result(model.parameters(), model.history)
