"""What scripts keep in and around a framework's trainer, on three real ranks."""

import pytest

from tests.support import idioms, ranks

NET = """
import lightning as L
from lightning.pytorch import callbacks, loggers
L.seed_everything(0)
keeper = resumer.lightning.Resumer(run_dir="run")

class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = nn.Sequential(nn.Linear(4, 8), nn.Tanh()), nn.Linear(8, 1)
    def loss(self, batch): return (self.head(self.backbone(batch[0])) - batch[1]).square().mean()
    def training_step(self, batch, _):
        disturb(keeper.run)
        self.log("loss", loss := self.loss(batch))
        return loss
    def configure_optimizers(self): return torch.optim.AdamW(self.parameters(), 0.01)

def trainer(*more, **options):
    options = {"logger": False, "enable_checkpointing": False, "max_epochs": 4, "strategy": "ddp", **options}
    return L.Trainer(accelerator="cpu", devices=3, enable_progress_bar=False, callbacks=[keeper, *more], **options)
"""
LIGHTNING = {
    "the best model, in one logger folder": """
        class Validated(Net):
            def validation_step(self, batch, _):
                self.log("val_loss", self.loss(batch) + 9 * self.current_epoch, sync_dist=True)

        model, best = Validated(), callbacks.ModelCheckpoint(monitor="val_loss")
        trainer(best, logger=True, enable_checkpointing=True).fit(model, batches(48), batches(24))
        assert "epoch=0" in best.best_model_path and os.listdir("lightning_logs") == ["version_0"]
        result(model, best.best_model_score.item())
    """,
    "one CSV row per step": """
        fit = trainer(logger=loggers.CSVLogger("logs", flush_logs_every_n_steps=3), log_every_n_steps=1)
        fit.fit(model := Net(), batches(48))
        fit.strategy.barrier()
        rows = open("logs/lightning_logs/version_0/metrics.csv").readlines()
        assert len(rows) == 17
        result(model, rows)
    """,
    "fine-tuning": """
        class Tuned(Net):
            def configure_optimizers(self): return torch.optim.AdamW(self.head.parameters(), 0.01)

        trainer(callbacks.BackboneFinetuning(1)).fit(model := Tuned(), batches(48))
        result(model)
    """,
    "stochastic weight averaging": """
        trainer(callbacks.StochasticWeightAveraging(0.05, 2, 2, device=None)).fit(model := Net(), batches(48))
        result(model)
    """,
    "weight averaging that replaces a scheduler": """
        class Scheduled(Net):
            def configure_optimizers(self):
                optimizer = super().configure_optimizers()
                return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.9**epoch)]

        trainer(callbacks.StochasticWeightAveraging(0.05, 2, 3)).fit(model := Scheduled(), batches(48))
        result(model)
    """,
    "reloaded loaders": """
        stages = [batches(48) for _ in range(2)]
        class Staged(Net):
            def train_dataloader(self): return stages[self.current_epoch // 2]

        trainer(reload_dataloaders_every_n_epochs=2).fit(model := Staged())
        result(model)
    """,
}


@pytest.mark.parametrize("text", LIGHTNING.values(), ids=LIGHTNING)
@pytest.mark.long
def test_lightning(tmp_path, text):
    idioms.assert_exact(tmp_path, idioms.script(NET, text), stops=[6, 14])


@pytest.mark.long
def test_the_callback_serves_pytorch_lightning_beside_lightning(tmp_path):
    other = NET.replace("import lightning", "import lightning, pytorch_lightning")
    other = other.replace("from lightning.pytorch", "from pytorch_lightning")
    idioms.assert_exact(tmp_path, idioms.script(other, LIGHTNING["one CSV row per step"]), stops=[6])


def test_a_lightning_modules_own_attribute_comes_back(tmp_path):
    text = """
        class Annealed(Net):
            heat = 1.0
            def loss(self, batch):
                self.heat *= 0.9
                return self.heat * super().loss(batch)

        trainer().fit(model := Annealed(), batches(48))
        result(model)
    """
    idioms.assert_exact(tmp_path, idioms.script(NET, text), stops=[6])


TRAINER = """
import transformers
from transformers.trainer_utils import get_last_checkpoint

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()
    def forward(self, x, labels): return {"loss": (self.net(x) - labels).square().mean()}

class Disturbed(transformers.Trainer):
    def training_step(self, *args, **options):
        disturb(run)
        return super().training_step(*args, **options)

def make(kind, **options):
    transformers.set_seed(0)
    rows = [{"x": torch.randn(4), "labels": torch.randn(1)} for _ in range(24)]
    arguments = transformers.TrainingArguments(
        "out", per_device_train_batch_size=2, use_cpu=True, ddp_backend="gloo", disable_tqdm=True, **options
    )
    return kind(Net(), arguments, train_dataset=rows)
"""


@pytest.mark.long
def test_a_trainer_subclasss_own_attribute_comes_back(tmp_path):
    text = """
        class Annealed(Disturbed):
            heat = 1.0
            def compute_loss(self, *args, **options):
                self.heat *= 0.9
                return self.heat * super().compute_loss(*args, **options)

        run = resumer.transformers.attach(trainer := make(Annealed, save_strategy="no"), run_dir="run")
        trainer.train()
        result(trainer.model)
    """
    stopped = idioms.assert_exact(tmp_path, idioms.script(TRAINER, text), stops=[6])
    assert "is not saved" not in "".join(stopped.logs)


@pytest.mark.long
def test_a_checkpoint_that_the_script_finds_by_itself_is_ignored_with_a_note(tmp_path):
    text = """
        last = get_last_checkpoint("out") if os.path.isdir("out") else None
        run = resumer.transformers.attach(trainer := make(Disturbed, save_steps=2), run_dir="run")
        trainer.train(resume_from_checkpoint=last)
        result(trainer.model)
    """
    calm, stopped = idioms.both(tmp_path, idioms.script(TRAINER, text), stops=[5])
    assert (stopped.results, stopped.status.exact) == (calm.results, True)
    assert "resume_from_checkpoint is ignored" in stopped.logs[1]


@pytest.mark.long
def test_a_batch_sampler_inside_accelerates_gets_the_epochs_that_the_trainer_alone_gives_it(tmp_path):
    text = """
        class Shuffling(torch.utils.data.BatchSampler):
            epoch = 0
            def set_epoch(self, epoch): self.epoch = epoch
            def __iter__(self):
                generator = torch.Generator().manual_seed(self.epoch)
                return iter(torch.randperm(24, generator=generator).view(-1, 2).tolist())

        class Own(Disturbed if "PLAIN" not in os.environ else transformers.Trainer):
            def get_train_dataloader(self):
                loader = DataLoader(self.train_dataset, batch_sampler=Shuffling(range(24), 2, True))
                return self.accelerator.prepare(loader)

        trainer = make(Own, save_strategy="no", num_train_epochs=3)
        if "PLAIN" not in os.environ:
            run = resumer.transformers.attach(trainer, run_dir="run", reseed=False)
        trainer.train()
        result(trainer.model)
    """
    text = idioms.script(TRAINER, text)
    ranks.until_done(idioms.write(tmp_path / "plain", text), 2, case={}, env={"PLAIN": "1"})
    stopped = idioms.run(tmp_path / "stopped", text, count=2, stops=[8])
    assert stopped.results["result-0"] == (tmp_path / "plain/result-0").read_text()
    assert stopped.status.exact is True
