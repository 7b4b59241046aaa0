"""The character model under Lightning. The callback is the one added line."""

import os

import lightning
import torch
from char_gpt import CharGPT, Windows
from torch.utils.data import DataLoader, random_split

import resumer


class Learner(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = CharGPT()

    def loss(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.network(batch[0]).transpose(1, 2), batch[1])

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return self.loss(batch)

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 3e-3)


if __name__ == "__main__":
    lightning.seed_everything(0)
    train, validation = random_split(Windows(40_000), [0.9, 0.1])
    devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    trainer = lightning.Trainer(
        strategy="ddp",
        devices=devices,
        num_nodes=int(os.environ.get("WORLD_SIZE", 1)) // devices,
        max_epochs=2,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        callbacks=[resumer.lightning.Resumer()],
    )
    trainer.fit(Learner(), DataLoader(train, 12, shuffle=True), DataLoader(validation, 12))
