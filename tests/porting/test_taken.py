"""Data that a ported loop takes with `next()` comes back, as plain Python would have given it."""

import re

import pytest

from tests.support import unedited
from tests.support.marks import long_but

DATA = """
class Noisy(torch.utils.data.Dataset):
    def __len__(self): return 14
    def __getitem__(self, index): return torch.rand(4) + index / 14 + random.random()
model, optimizer = network()
"""
STEPS = """
for step in range(16):
    train(model, optimizer, take())
    tick(step)
result(model)
"""
TAKEN = {
    "an endless generator": """
def forever(loader):
    while True:
        for x in loader:
            yield x * 2
source = forever(DataLoader(Noisy(), 4, shuffle=True))
take = lambda: next(source)
""",
    "an iterator that is made again": """
loader = DataLoader(Noisy(), 4, shuffle=True)
iterator = iter(loader)
def take():
    global iterator
    try:
        return next(iterator)
    except StopIteration:
        iterator = iter(loader)
        return next(iterator)
""",
    "workers and a sampler's epoch": """
sampler = torch.utils.data.DistributedSampler(Noisy(), 1, 0)
def forever(loader):
    for epoch in range(99):
        sampler.set_epoch(epoch)
        for number, x in enumerate(loader):
            yield x + number
source = forever(DataLoader(Noisy(), 3, sampler=sampler, num_workers=2))
next(source)
take = lambda: next(source)
""",
    "a generator in a generator": """
def one_pass(loader, scale):
    for x in loader:
        yield x * scale
def forever(loader):
    scale = 1.0
    while True:
        yield from one_pass(loader, scale)
        scale *= 0.5
source = forever(DataLoader(Noisy(), 4, shuffle=True))
take = lambda: next(source)
""",
    "a generator with no loader": """
def windows(rows):
    position, order = 0, torch.randperm(len(rows))
    while True:
        if position + 4 > len(rows):
            position, order = 0, torch.randperm(len(rows))
        position += 4
        yield rows[order[position - 4 : position]]
source = windows(torch.randn(14, 4))
take = lambda: next(source)
""",
    "a sampler that repeats": """
class Repeating:
    def __init__(self): self.order = list(range(14))
    def __iter__(self):
        while True:
            random.shuffle(self.order)
            yield from self.order
iterator = iter(DataLoader(Noisy(), 4, sampler=Repeating()))
take = lambda: next(iterator)
""",
    "a stream": """
class Stream(torch.utils.data.IterableDataset):
    def __init__(self): self.rng, self.count = random.Random(1), 0
    def __iter__(self):
        while True:
            self.count += 1
            yield torch.rand(4) + self.rng.random() + self.count / 99
iterator = iter(DataLoader(Stream(), 4))
take = lambda: next(iterator)
""",
    "a StatefulDataLoader": """
from torchdata.stateful_dataloader import StatefulDataLoader
def forever(loader):
    while True:
        yield from loader
source = forever(StatefulDataLoader(torch.randn(14, 4), 4, shuffle=True))
take = lambda: next(source)
""",
}
PLAN = {"1": "USR2", "7": "KILL", "10": "USR2"}


@pytest.mark.parametrize("case", long_but(TAKEN, "an endless generator", "workers and a sampler's epoch"))
def test_it_ends_as_under_plain_python(tmp_path, case):
    unedited.assert_as_plain(tmp_path, DATA + TAKEN[case] + STEPS, PLAN)


def test_an_iterator_of_each_epoch_goes_on_and_loads_no_sample_twice(tmp_path):
    text = """
        class Counted(torch.utils.data.Dataset):
            def __len__(self): return 40
            def __getitem__(self, index):
                print("loaded")
                return torch.rand(4) + index / 40
        model, optimizer = network()
        loader = DataLoader(Counted(), 2, shuffle=True)
        for epoch in range(2):
            iterator = iter(loader)
            for number in range(len(loader)):
                train(model, optimizer, next(iterator))
                tick(epoch, number)
        result(model)
    """
    plain, disturbed = unedited.assert_as_plain(tmp_path, text, {"1.15": "USR2"})
    assert disturbed.log.count("loaded") == plain.log.count("loaded") + 2  # The proof's step is made twice.


def test_a_dataset_that_only_a_generator_has_is_not_stored(tmp_path):
    data = TAKEN["an endless generator"].replace("Noisy()", "torch.randn(100_000, 4)")
    ported = unedited.run(tmp_path, DATA + data + STEPS, {"1": "USR2"})
    sizes = [path.stat().st_size for path in tmp_path.glob("run/checkpoints/*/*.safetensors")]
    assert ported.status.exact and len(sizes) > 1 and max(sizes) < 400_000


def test_it_differs_with_the_generators_left_out(tmp_path):
    sabotage = "from resumer.cpython import suspended; suspended.waiting = lambda generator: []"
    text = DATA + TAKEN["an endless generator"] + STEPS
    plain, disturbed = unedited.both(tmp_path, text, PLAN, SABOTAGE=sabotage)
    assert disturbed.results != plain.results and disturbed.status.exact is False


@pytest.mark.parametrize("case", long_but([*TAKEN][:4], "an iterator that is made again"))
@pytest.mark.long
def test_persistent_workers_come_back(tmp_path, case):
    data = re.sub(r"(shuffle=True|num_workers=2)\)", "PERSISTENT)", TAKEN[case])
    shuffle = "" if "sampler" in case else "shuffle=True, "
    data = data.replace("PERSISTENT", f"{shuffle}num_workers=2, persistent_workers=True")
    _, disturbed = unedited.assert_as_plain(tmp_path, DATA + data + STEPS, PLAN | {"3": "USR2", "12": "USR2"})
    assert "replaying" not in disturbed.log


@pytest.mark.long
@pytest.mark.parametrize("steps", [3, 4])
def test_persistent_workers_come_back_to_an_iterator_of_each_epoch(tmp_path, steps):
    text = f"""
loader = DataLoader(Noisy(), 4, shuffle=True, num_workers=2, persistent_workers=True)
preview = iter(loader)
next(preview)
for epoch in range(4):
    iterator = iter(loader)
    for number in range({steps}):
        train(model, optimizer, next(iterator))
        tick(epoch, number)
result(model)
"""
    unedited.assert_as_plain(
        tmp_path, DATA + text, {"0.1": "USR2", "1.2": "USR2", "2.0": "KILL", "3.0": "USR2"}
    )


NAMED = {
    "a stream": ("rows = Stream()", "", "iterator is an iterator"),
    "a second pass": ("", "step == 4 and next(iter(loader))", "takes from two iterators"),
    "a change": (
        "rows.scale = [1]",
        "rows.scale[0] = step",
        "dataset.scale has changed since the persistent",
    ),
    "a container": ("rows = Remembering()", "", "cannot be put back"),
}


@pytest.mark.long
@pytest.mark.parametrize("case", NAMED)
def test_persistent_workers_that_cannot_come_back_are_named(tmp_path, case):
    setup, in_step, words = NAMED[case]
    text = f"""
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self): return iter(torch.randn(99, 4))
class Remembering(Noisy):
    recent = ()
    def __getitem__(self, index):
        self.recent = [*self.recent, index]
        return torch.rand(4) + sum(self.recent)
rows = Noisy()
{setup}
loader = DataLoader(rows, 1, num_workers=1, persistent_workers=True)
iterator = iter(loader)
for step in range(9):
    train(model, optimizer, next(iterator))
    {in_step}
"""
    ported = unedited.run(tmp_path, DATA + text, {})
    assert ported.status.exact is None and words in ported.log, ported.log
