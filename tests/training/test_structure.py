"""State that a `state_dict` leaves out, and state in plain variables."""

import pytest

from tests.support import idioms

START = "run, model, optimizer, loader = start()"
BARE = "run, model, optimizer, loader = start(lambda model: model)"
EPOCHS = """
run.track(model=model, optimizer=optimizer, **more)
for epoch in run.epochs(4):
    begin(epoch)
    for x, y in run.batches(loader):
        step(x, y)
result(model, *extra())
"""
DEFAULTS = """
more, extra = {}, tuple
def begin(epoch): pass
def step(x, y): train(run, model, optimizer, x, y)
"""

NO_CHANGES = "from resumer.snapshot import entries; entries.write = lambda *_: ([], [])"

STRUCTURE = {
    "a layer is unfrozen": (
        BARE,
        """
        model[0].requires_grad_(False)
        def begin(epoch):
            if epoch == 1: model[0].requires_grad_(True)
        """,
    ),
    "a module is put in eval mode": (
        START,
        """
        def begin(epoch):
            if epoch == 1: model.module[2].eval()
        """,
    ),
    "a tracked dict lets go of a constant": (
        START,
        """
        zero = torch.zeros(4, 4)
        more, extra = {"state": {"hidden": zero}}, lambda: [zero.sum().item()]
        def begin(epoch): more["state"]["hidden"] = zero
        def step(x, y):
            more["state"]["hidden"] = torch.tanh(x + more["state"]["hidden"])
            train(run, model, optimizer, more["state"]["hidden"], y)
        """,
    ),
}
MORE = {
    "a parameter group is added": (
        BARE,
        """
        optimizer = torch.optim.AdamW(model[3].parameters(), 0.01)
        model[0].requires_grad_(False)
        def begin(epoch):
            if epoch == 1:
                optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.001})
        """,
    ),
    "a buffer grows": (
        BARE,
        """
        model.register_buffer("losses", torch.zeros(0))
        def step(x, y):
            loss = train(run, model, optimizer, x, y + model.losses.sum() / 10)
            model.losses = torch.cat([model.losses, torch.tensor([loss])])
        """,
    ),
    "the scheduler is replaced": (
        START,
        """
        more = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)}
        def begin(epoch):
            if epoch == 1:
                more["scheduler"] = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
                run.track(**more)
        def step(x, y):
            train(run, model, optimizer, x, y)
            more["scheduler"].step()
        """,
    ),
    "aliases": (
        START,
        """
        lr, recent, seen = torch.tensor(0.1), collections.deque(maxlen=3), set()
        optimizer = torch.optim.AdamW(model.parameters(), lr, foreach=False)
        more, extra = {"state": {"recent": recent, "seen": seen}}, lambda: [len(seen)]
        def step(x, y):
            lr.fill_(0.1 / (run.step + 1))
            recent.append(train(run, model, optimizer, x, y + sum(recent) / 9))
            seen.add(run.step)
        """,
    ),
    "a dataclass and a list of optimizers": (
        START,
        """
        @dataclasses.dataclass
        class Progress:
            tokens: int = 0
        progress, layers = Progress(), model.module
        optimizer = [torch.optim.AdamW(layers[0].parameters()), torch.optim.Adagrad(layers[3].parameters())]
        more, extra = {"progress": progress}, lambda: [progress]
        def step(x, y):
            model.zero_grad()
            train(run, model, optimizer[run.step % 2], x, y)
            progress.tokens += len(x)
        """,
    ),
}


def text_of(case):
    return idioms.script(case[0], DEFAULTS, case[1], EPOCHS)


@pytest.mark.parametrize("case", (STRUCTURE | MORE).values(), ids=STRUCTURE | MORE)
@pytest.mark.parametrize("tracked", [True, False], ids=["tracked", "not tracked"])
@pytest.mark.long(from_case=3)
def test_it_comes_back(tmp_path, case, tracked):
    text = text_of(case) if tracked else text_of(case).replace("run.track(", "dict(")
    idioms.assert_exact(tmp_path, text, count=1, stops=(2, 6, 10))


@pytest.mark.parametrize("case", STRUCTURE.values(), ids=STRUCTURE)
def test_it_does_not_with_the_values_alone(tmp_path, case):
    idioms.assert_differs_without(NO_CHANGES, tmp_path, text_of(case), count=1, stops=[10])


FSDP = """
    from torch.distributed.fsdp import fully_shard
    run, model, optimizer, loader = start(fully_shard)
    run.track(model=model, optimizer=optimizer)
    for step in run.steps(12):
        model.set_requires_gradient_sync(step % 4 == 3)
        model(torch.randn(2, 4)).square().sum().backward()
        if step % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()
        disturb(run)
    result(model)
"""


@pytest.mark.long
def test_a_stop_waits_for_the_gradients_that_fsdp_has_not_reduced(tmp_path):
    idioms.assert_exact(tmp_path / "on", FSDP, stops=[2, 7])
    off = "from resumer.training.state import fsdp; fsdp.holds_gradients = lambda model: False"
    idioms.assert_differs_without(off, tmp_path / "off", FSDP, stops=[2])


VARIABLES = """
    run, model, optimizer, _ = start()
    x, seen, best, losses, began = torch.randn(4, 4), 0, 1e9, [], time.time()
    run.track(model=model, optimizer=optimizer)
    {track}
    for _ in run.steps(12):
        losses.append(train(run, model, optimizer, x, x[:, :1] * seen))
        best = min(best, losses[-1])
        x, seen = torch.randn(4, 4), seen + 1
        print(time.time() - began)
        began = time.time()
    result(model, seen, best, losses)
"""


@pytest.mark.parametrize("names", ["", '"x", "seen", "best", "losses"'], ids=["all", "named"])
@pytest.mark.parametrize("form", ["{}", "def main():{}\nmain()"], ids=["module", "function"])
@pytest.mark.long(from_case=1)
def test_variables_are_rebound(tmp_path, form, names):
    text = form.format(VARIABLES.format(track=f"run.track_variables({names})"))
    idioms.assert_exact(tmp_path, text, count=1, stops=[2, 7])


def test_attributes_are_rebound(tmp_path):
    text = """
        class Trainer:
            def __init__(self):
                self.run, self.model, self.optimizer, self.loader = start()
                self.tokens = 0
                self.run.track(model=self.model, optimizer=self.optimizer)
                self.run.track_variables("self.tokens")

            def epoch(self):
                for x, y in self.run.batches(self.loader):
                    self.tokens += len(x)
                    train(self.run, self.model, self.optimizer, x, y / self.tokens)

        trainer = Trainer()
        for epoch in trainer.run.epochs(3):
            trainer.epoch()
        result(trainer.model, trainer.tokens)
    """
    idioms.assert_exact(tmp_path, text, count=1, stops=[2, 7])
