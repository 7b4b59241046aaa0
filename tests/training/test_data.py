"""Ways in which scripts iterate their data, on three real ranks. Each is exact, or is named."""

import subprocess
import sys
import types

import pytest

from resumer.training.data import pass_start
from tests.support import idioms, plain_loop, ranks
from tests.support.marks import long_but

SET_UP = """
from tqdm import tqdm
run, model, optimizer, loader = start()
run.track(model=model, optimizer=optimizer)
def step(x, y): return train(run, model, optimizer, x, y)
"""

COUNTING = """
    for epoch in run.epochs(3):
        for i, (x, y) in enumerate(run.batches(loader), start=epoch * len(loader)):
            step(x, y / (1 + i))
"""
STREAMS = """
    one, other = run.stream(loader), run.stream(batches(12, num_workers=1))
    for _ in run.steps(12):
        (x, y), (more, _), (most, _) = next(one), next(one), next(other)
        step(x + more + most, y)
"""
PERSISTENT = """
    class Reshuffling(IterableDataset):
        epoch = -1
        def __iter__(self):
            self.epoch += 1
            return ((4 * self.epoch + i, torch.randn(4)) for i in range(4))

    loader = DataLoader(Reshuffling(), num_workers=1, persistent_workers=True)
    for epoch in run.epochs(3):
        for number, x in run.batches(loader):
            assert number == run.step or "SABOTAGE" in os.environ
            step(x, number / 10)
"""
PIPELINE = """
    class Shuffle:
        epoch = -1
        def run(self, items):
            self.epoch += 1
            return ((4 * self.epoch + i, torch.randn(4)) for i in items)

    class Pipeline(IterableDataset):
        def __init__(self, *stages): self.stages = list(stages)
        def __iter__(self):
            items = self.stages[0]
            for stage in self.stages[1:]:
                items = stage.run(items)
            yield from items

    loader = Pipeline(DataLoader(Pipeline(range(4), Shuffle()), %s))
    for epoch in run.epochs(3):
        for number, x in run.batches(loader):
            assert number == run.step or "SABOTAGE" in os.environ
            step(x, number / 10)
"""
WRAPPED = PIPELINE % "num_workers=1, persistent_workers=True"
IGNORED = (PIPELINE % "").replace("    for epoch", "    run.ignore('loader')\n    for epoch")
"""The walk over objects leaves this pipeline alone, so only the counters of its parts can bring it back."""
NOISY = """
    class Noisy(Dataset):
        def __len__(self): return 4
        def __getitem__(self, i): return torch.randn(4), torch.randn(1)

    class Counting:
        passes = 0
        def __init__(self, loader): self.loader = loader
        def __iter__(self):
            self.passes += 1
            return ((x, y * self.passes) for x, y in self.loader)

    loader = DataLoader(Noisy(), num_workers=1, persistent_workers=True)
    for epoch in run.epochs(3):
        for x, y in run.batches(tqdm(Counting(loader))):
            step(x, y)
"""
SHUFFLING_STREAM = """
    class Shards(IterableDataset):
        def __init__(self): self.order = %s
        def __iter__(self):
            np.random.shuffle(%s)
            return (torch.full((4,), sum(map(ord, str(item))) / 999) for item in self.order[:5])

    shards = run.stream(DataLoader(Shards()))
    for _ in run.steps(12):
        step(next(shards), 1.0)
"""
SHUFFLED_IN_PLACE = {
    "indices": SHUFFLING_STREAM % ("list(range(9))", "self.order"),
    "file names": SHUFFLING_STREAM % ("[f'shard-{number}' for number in range(9)]", "self.order"),
    "buckets": SHUFFLING_STREAM % ("[[number, 9] for number in range(9)]", "self.order"),
    "a tensor": SHUFFLING_STREAM % ("torch.arange(9)", "self.order.numpy()"),
}
ONLY_BEGUN = "    from resumer.training.data import iterated; iterated.MAX_EARLIER_BATCHES = 0" + WRAPPED
EXACT = {
    "enumerate with a start": COUNTING,
    "enumerate around a progress bar": """
        for epoch in run.epochs(3):
            bar = tqdm(run.batches(loader))
            for i, (x, y) in enumerate(bar, 1):
                step(x, y / i)
    """,
    "streams": STREAMS,
    "a stream zipped with the loop": """
        other = run.stream(batches(12))
        for epoch in run.epochs(3):
            for (x, y), (more, _) in zip(run.batches(loader), other):
                step(x + more, y)
    """,
    "a tracked sampler": """
        class Curriculum(torch.utils.data.Sampler):
            def __init__(self): self.random, self.reach = np.random.default_rng(run.rank), 4
            def __len__(self): return 16
            def __iter__(self):
                self.reach = min(16, self.reach + 3)
                return (int(self.random.integers(self.reach)) for _ in range(16))
            def state_dict(self): return {"random": self.random.bit_generator.state, "reach": self.reach}
            def load_state_dict(self, state):
                self.random.bit_generator.state, self.reach = state["random"], state["reach"]

        loader = DataLoader(loader.dataset, 4, sampler=Curriculum())
        run.track(sampler=loader.sampler)
        for epoch in run.epochs(3):
            for x, y in run.batches(loader):
                step(x, y)
    """,
    "a dataset that counts in tracked state": """
        seen, rows = torch.zeros(16), loader.dataset
        class Counted(Dataset):
            def __len__(self): return 16
            def __getitem__(self, i):
                seen[i] += 1
                return rows[i]

        run.track(seen=seen)
        for epoch in run.epochs(3):
            for x, y in run.batches(DataLoader(Counted(), 4)):
                step(x, y)
        assert seen.eq(3).all()
    """,
    "a loader's own __iter__ and a changed collate_fn": """
        class Scaled(DataLoader):
            def __iter__(self): return (100 * batch for batch in super().__iter__())

        plain, scaled = DataLoader(range(2)), Scaled(range(2))
        for epoch in run.epochs(3):
            plain.collate_fn = scaled.collate_fn = lambda items, epoch=epoch: items[0] + 2 * epoch
            for batch in run.batches(plain):
                assert batch == run.batch + 2 * epoch
                step(*loader.dataset[:4])
            for batch in run.batches(scaled):
                assert batch == 100 * (run.batch + 2 * epoch)
                step(*loader.dataset[:4])
    """,
    "persistent workers that count epochs": PERSISTENT,
    "a stage of a pipeline that counts epochs": PIPELINE % "",
    "the same, in a loader that is ignored": IGNORED,
    "persistent workers inside a wrapper": WRAPPED,
    "the same, with too many earlier batches to replay": ONLY_BEGUN,
    "persistent workers inside new wrappers for each epoch": NOISY,
}
NAMED = {
    "an endless generator": (
        """
        def forever():
            while True:
                yield from loader
        endless = forever()
        for _ in run.steps(12):
            step(*next(endless))
        """,
        "make it with run.stream",
    ),
    "islice": (
        """
        for epoch in run.epochs(4):
            for x, y in itertools.islice(run.batches(loader), 3):
                step(x, y)
        """,
        "islice around the loop at train.py",
    ),
    "zip": (
        """
        other = batches()
        for epoch in run.epochs(3):
            for (x, y), (more, _) in zip(run.batches(loader), other):
                step(x + more, y)
        """,
        "run.stream",
    ),
}


def whole(text):
    return idioms.script(SET_UP, text, "result(model, run.step)")


@pytest.mark.parametrize("text", EXACT.values(), ids=EXACT)
@pytest.mark.long(from_case=3)
def test_exact(tmp_path, text):
    idioms.assert_exact(tmp_path, whole(text), count=1, stops=[2, 7, 8])


@pytest.mark.parametrize("case", long_but(SHUFFLED_IN_PLACE, "file names"))
def test_a_stream_that_shuffles_a_list_of_its_own_in_place_is_exact(tmp_path, case):
    idioms.assert_exact(tmp_path, whole(SHUFFLED_IN_PLACE[case]), count=1, stops=[2, 7, 8])


def test_of_a_streams_shuffled_file_names_only_the_order_is_stored():
    class Shards:
        def __init__(self, folder):
            self.names = [f"{folder}/{number}" for number in range(4)]

    context = types.SimpleNamespace(is_stream=True)
    first = Shards("/first")
    pass_start.held_at_start(context, [first], None)
    first.names = [first.names[index] for index in (1, 2, 0, 3)]
    saved = pass_start.held_at_start(context, [first], None)
    assert "first" not in repr(saved)
    pass_start.held_at_start(context, [second := Shards("/second")], saved)
    assert second.names == ["/second/1", "/second/2", "/second/0", "/second/3"]


@pytest.mark.parametrize(("text", "advice"), NAMED.values(), ids=NAMED)
def test_named_in_the_first_attempt_and_after_a_resume(tmp_path, text, advice):
    calm, _ = idioms.assert_named(tmp_path, whole(text), advice, count=1, stops=[5])
    assert advice in calm.logs[0]


def test_ranks_have_the_collectors_threshold_that_users_have(tmp_path):
    show = "import gc; print('THRESHOLD', gc.get_threshold())"
    usual = subprocess.check_output([sys.executable, "-I", "-c", show], text=True)
    assert usual in ranks.launch(idioms.write(tmp_path, show), 1).log
    assert usual == subprocess.check_output([sys.executable, "-c", show], text=True)


@pytest.mark.parametrize("threshold", [1, 700, 1_000_000])
def test_enumerate_is_found_however_often_the_collector_runs(tmp_path, threshold):
    """The search for wrappers begins among the youngest objects, and each collection makes them older."""
    often = f"import gc; gc.set_threshold({threshold})"
    idioms.assert_exact(tmp_path, whole(COUNTING), count=1, stops=[7], SABOTAGE=often)


@pytest.mark.parametrize(
    ("text", "off"),
    [
        (COUNTING, "from resumer.cpython import wrapping; wrapping.set_count = lambda *_: True"),
        (STREAMS, "from resumer.training.data import in_use; in_use.Stream.restore = lambda *_: None"),
        (
            PERSISTENT,
            "from resumer.training.data import iterated; iterated.Replaying.keeps_workers = "
            "lambda self, context: not os.path.exists('STOPS-7-0')",
        ),
        (
            IGNORED,
            "from resumer.training.data import pass_start; pass_start.restore_counters = lambda *_: None",
        ),
        (PIPELINE % "", "from resumer.snapshot import entries; entries.write = lambda *_: ([], [])"),
        (
            SHUFFLED_IN_PLACE["indices"],
            "from resumer.training.data import pass_start; pass_start._put_back = lambda *_: None",
        ),
        (
            ONLY_BEGUN,
            "from resumer.training.data import iterated; iterated.Reseeding.__call__ = lambda *_: None",
        ),
        (NOISY, "from resumer.training.data import iterated; iterated.have_started = lambda _: True"),
    ],
    ids=[
        "enumerate",
        "streams",
        "persistent workers",
        "counters",
        "changes",
        "samplers",
        "reseeding",
        "new wrappers",
    ],
)
def test_the_run_differs_when_a_mechanism_is_off(tmp_path, text, off):
    idioms.assert_differs_without(off, tmp_path, whole(text), count=1, stops=[7])


def test_training_outside_resumers_loops_is_warned_of(tmp_path):
    text = """
        for epoch in run.epochs(2):
            pass
        for x, y in loader:
            step(x, y)
    """
    assert "in a loop that is not resumer's" in idioms.run(tmp_path, whole(text), 1).logs[0]


def test_a_loader_that_applies_its_state_late_is_not_asked_before_its_first_batch(tmp_path):
    set_up = """
        class Late:
            rows, at, loaded = torch.randn(4, 4, 5), 0, None
            def __iter__(self):
                self.at, self.loaded = self.loaded or 0, None
                while self.at < 4:
                    self.at += 1
                    yield self.rows[self.at - 1].split(4, 1)
            def state_dict(self):
                self.loaded = None
                return {"at": self.at}
            def load_state_dict(self, saved):
                self.loaded = saved["at"]
        loader = Late()
    """
    idioms.assert_exact(tmp_path, plain_loop.whole(set_up, plain_loop.STEP.format(1)), count=1, stops=[2, 7])
