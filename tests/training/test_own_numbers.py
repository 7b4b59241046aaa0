"""With `reseed=False` a script gives the numbers that it gives without resumer, and still resumes exactly."""

import pytest

from tests.support import idioms, ranks
from tests.support.marks import FRAMEWORKS

SET_UP = """
    WITH = "PLAIN" not in os.environ
    rank = int(os.environ["RANK"])
    random.seed(rank), np.random.seed(rank), torch.manual_seed(rank)

    class Noisy(Dataset):
        def __len__(self): return 16
        def __getitem__(self, i): return torch.randn(4) + random.random(), torch.tensor([np.random.rand() + i / 9])

    class Flowing(IterableDataset):
        def __iter__(self): return (Noisy()[i] for i in torch.randperm(16).tolist())
"""
PLAIN = """
    run = resumer.start(run_dir="run", reseed=False) if WITH else torch.distributed.init_process_group("gloo")
    model = DDP(network())
    optimizer, loader = torch.optim.AdamW(model.parameters(), 0.01), {}
    if WITH: run.track(model=model, optimizer=optimizer)
    for epoch in run.epochs(3) if WITH else range(3):
        for x, y in run.batches(loader) if WITH else loader:
            optimizer.zero_grad()
            (model(x + random.random()) - y).square().mean().backward()
            optimizer.step()
            if WITH: disturb(run)
    result(model)
"""
LIGHTNING = """
    import lightning as L
    keeper = resumer.lightning.Resumer(run_dir="run", reseed=False)

    class Net(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()
        def training_step(self, batch):
            if WITH: disturb(keeper.run)
            return (self.net(batch[0]) - batch[1]).square().mean()
        def validation_step(self, batch): self.net(batch[0])
        def configure_optimizers(self): return torch.optim.AdamW(self.parameters(), 0.01)

    L.seed_everything(0)
    trainer = L.Trainer(
        accelerator="cpu", strategy="ddp", devices=int(os.environ["WORLD_SIZE"]), max_epochs=3, logger=False,
        enable_checkpointing=False, enable_progress_bar=False, callbacks=[keeper] * WITH,
    )
    trainer.fit(model := Net(), DataLoader(Noisy(), 2, shuffle=True), DataLoader(Noisy(), 8))
    result(model)
"""
TRANSFORMERS = """
    import transformers

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network()
        def forward(self, x, labels): return {"loss": (self.net(x) - labels).square().mean()}

    class Disturbing(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            if WITH: disturb(run)

    arguments = transformers.TrainingArguments(
        per_device_train_batch_size=1, gradient_accumulation_steps=2, num_train_epochs=3, use_cpu=True,
        ddp_backend="gloo", save_strategy="no", disable_tqdm=True, remove_unused_columns=False,
    )
    collate = lambda rows: dict(zip(("x", "labels"), torch.utils.data.default_collate(rows)))
    trainer = transformers.Trainer(model := Net(), arguments, collate, Noisy(), callbacks=[Disturbing])
    run = WITH and resumer.transformers.attach(trainer, run_dir="run", reseed=False)
    trainer.train()
    result(model)
"""
SCRIPTS = {
    "no workers": PLAIN.format("DataLoader(Noisy(), 4, shuffle=True)"),
    "persistent workers": PLAIN.format(
        "DataLoader(Noisy(), 4, shuffle=True, num_workers=1, persistent_workers=True)"
    ),
    "iterable": PLAIN.format("DataLoader(Flowing(), 4, num_workers=1)"),
    "Lightning": LIGHTNING,
    "Transformers": TRANSFORMERS,
}


def without_resumer(folder, text, count):
    launched = ranks.launch(idioms.write(folder, text), count, env={"PLAIN": "1"})
    assert not any(launched.codes), launched
    return {path.name: path.read_text() for path in folder.glob("result-*")}


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(text, id=name, marks=FRAMEWORKS if text in (LIGHTNING, TRANSFORMERS) else ())
        for name, text in SCRIPTS.items()
    ],
)
def test_on_two_ranks_an_interrupted_run_equals_the_script_without_resumer(tmp_path, text):
    text = idioms.script(SET_UP, text)
    stopped = idioms.run(tmp_path / "with", text, 2, stops=[2, 4, 7])
    assert len(stopped.logs) == 4 and stopped.status.exact is True
    assert stopped.results == without_resumer(tmp_path / "plain", text, 2)


def test_with_reseeding_it_does_not(tmp_path):
    text = idioms.script(SET_UP, SCRIPTS["no workers"]).replace("reseed=False", "seed=0")
    assert idioms.run(tmp_path / "with", text, 1).results != without_resumer(tmp_path / "plain", text, 1)


def test_three_ranks_resume_exactly(tmp_path):
    idioms.assert_exact(tmp_path, idioms.script(SET_UP, SCRIPTS["no workers"]), stops=[2, 7], kills=[10])


def test_on_three_ranks_only_the_fixed_buckets_differ_from_the_script_without_resumer(tmp_path):
    text = idioms.script(SET_UP, SCRIPTS["no workers"])
    text = text.replace("reseed=False", "reseed=False, exact_reduction=False")
    assert idioms.run(tmp_path / "with", text, 3).results == without_resumer(tmp_path / "plain", text, 3)


CYCLING = """
    import types
    class Cycle:
        def __init__(self, loader): self.loader, self.batches = loader, iter(())
        def __iter__(self): return self
        def __next__(self):
            for batch in self.batches: return batch
            self.batches = (batch for batch in self.loader)
            return next(self.batches)
    torch.manual_seed(0)
    WITH = "PLAIN" not in os.environ
    run = resumer.start(run_dir="run", reseed=False) if WITH else types.SimpleNamespace(step=0, rank=0)
    model = network()
    optimizer, cycle = torch.optim.AdamW(model.parameters()), Cycle(batches())
    for x, y in run.batches(cycle) if WITH else cycle:
        if run.step == 10: break
        train(run, model, optimizer, x, y)
        if not WITH: run.step += 1
    result(model, cycle.loader.batch_size)
"""


def test_an_endless_iterator_that_is_left_by_break_raises_no_doubt(tmp_path):
    stopped = idioms.assert_exact(tmp_path, CYCLING, 1, stops=[2, 6])
    assert stopped.results == without_resumer(tmp_path / "plain", CYCLING, 1)
