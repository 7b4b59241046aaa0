"""With the script's own random numbers, a resume goes on in mid-pass without loading the pass again."""

import collections
import re

import pytest
from torch.utils.data import dataloader

from resumer.errors import Refused
from resumer.training.data import seeking
from tests.support import ranks, unedited
from tests.support.marks import FRAMEWORKS, long_but

DATA = """
class Photos(torch.utils.data.Dataset):
    def __init__(self):
        self.rng, self.count, self.recent = np.random.default_rng(5), 0, []
    def __len__(self): return 150
    def __getitem__(self, index):
        os.write(1, b"loaded\\n")
        self.count += 1
        return torch.rand(4) + index / 150 + random.random() + np.random.rand() + self.rng.random() + self.count / 99
def logged(loader):
    count = 0
    for number, x in enumerate(loader):
        count += 1
        yield x
model, optimizer = network()
"""
LOOP = """
for epoch in range(3):
    for number, x in enumerate(WRAP(loader)):
        train(model, optimizer, x)
        tick(epoch, number)
result(model)
"""
PLAN = {"0.40": "USR2", "1.49": "USR2", "2.20": "KILL", "2.47": "USR2"}
LOADERS = {
    "no workers": "loader = DataLoader(Photos(), 3, shuffle=True); WRAP = lambda it: it",
    "workers": "loader = DataLoader(Photos(), 3, shuffle=True, num_workers=2); WRAP = lambda it: it",
    "persistent workers beneath a generator": (
        "loader = DataLoader(Photos(), 3, shuffle=True, num_workers=3, persistent_workers=True); WRAP = logged"
    ),
    "a generator of its own": (
        "loader = DataLoader(Photos(), 3, shuffle=True, num_workers=1, generator=torch.Generator().manual_seed(1),"
        " worker_init_fn=lambda worker: np.random.seed(worker), persistent_workers=True); WRAP = lambda it: it"
    ),
    "a sampler that shuffles its buckets in place": """
class Buckets:
    def __init__(self):
        self.batches = [list(range(start, start + 3)) for start in range(0, 150, 3)]
        self.by_class = dict(a=list(range(9)), b=list(range(9, 20)))
    def __len__(self): return 50
    def __iter__(self):
        random.shuffle(self.batches)
        random.shuffle(self.by_class["b"])
        for batch in self.batches:
            random.shuffle(batch)
            yield batch[:random.randint(2, 3)] + self.by_class["b"][:1]
loader = DataLoader(Photos(), batch_sampler=Buckets(), num_workers=2); WRAP = lambda it: it""",
    "no workers beneath a generator": "loader = DataLoader(Photos(), 3, shuffle=True); WRAP = logged",
}


def assert_seeks(folder, text, plan=PLAN, in_flight=50):
    plain, disturbed = unedited.assert_as_plain(folder, text, plan)
    assert "replaying" not in disturbed.log
    assert disturbed.log.count("loaded") - plain.log.count("loaded") <= in_flight * len(plan)


@pytest.mark.parametrize("case", long_but(LOADERS, "workers"))
def test_it_seeks_and_ends_as_under_plain_python(tmp_path, case):
    assert_seeks(tmp_path, DATA + LOADERS[case] + LOOP)


@FRAMEWORKS
@pytest.mark.long
@pytest.mark.parametrize("workers", [0, 2])
def test_it_seeks_beneath_accelerates_loader_which_reads_ahead(tmp_path, workers):
    loader = f"DataLoader(Photos(), 3, shuffle=True, num_workers={workers})"
    text = f"os.environ.pop('LOCAL_RANK'); import accelerate\nloader = accelerate.Accelerator().prepare({loader})"
    assert_seeks(tmp_path, DATA + text + "; WRAP = lambda it: it" + LOOP)


def test_it_differs_without_the_workers_states(tmp_path):
    sabotage = "from resumer.training.data import loader_state as it; it.LoadingState.set = lambda *_: None"
    plain, disturbed = unedited.both(
        tmp_path, DATA + LOADERS["workers"] + LOOP, {"0.9": "USR2"}, SABOTAGE=sabotage
    )
    assert disturbed.results != plain.results and disturbed.status.exact is False


@pytest.mark.parametrize("method", ["_reset", "_get_data", "_next_index", "_try_put_index"])
def test_a_torch_whose_iterator_takes_other_arguments_is_refused(monkeypatch, method):
    monkeypatch.setattr(dataloader._MultiProcessingDataLoaderIter, method, lambda self, a, b, c: None)
    with pytest.raises(Refused, match=f"{method}.*other parameters"):
        seeking.install()()


@pytest.mark.parametrize("persistent", long_but([False, True], False))
@pytest.mark.long
def test_workers_that_change_a_container_are_replayed(tmp_path, persistent):
    data = DATA.replace(
        "self.count += 1", "self.recent = [*self.recent[-3:], index]; index = sum(self.recent)"
    )
    loader = LOADERS["workers"].replace("num_workers=2", f"num_workers=2, persistent_workers={persistent}")
    _, disturbed = unedited.assert_as_plain(tmp_path, data + loader + LOOP, {"1.9": "USR2"})
    assert "replaying 10 batches" in disturbed.log


@pytest.mark.long
def test_a_dataset_that_each_epoch_makes_goes_on_with_its_own_counter(tmp_path):
    loop = LOOP.replace("WRAP(loader)", "DataLoader(Photos(), 3, shuffle=True)")
    assert_seeks(tmp_path, DATA + loop)


@pytest.mark.parametrize("leaves", long_but(["pass", "break"], "break"))
@pytest.mark.long
def test_a_validations_persistent_workers_come_back_even_from_a_pass_that_was_left(tmp_path, leaves):
    text = f"""
        loader, scores = batches(), []
        validation = DataLoader(Photos(), 10, shuffle=True, num_workers=2, persistent_workers=True)
        for epoch in range(5):
            for number, x in enumerate(loader):
                train(model, optimizer, x + sum(scores) / 99)
                tick(epoch, number)
            for x in validation:
                scores.append(x.mean().item())
                if len(scores) % 3 == 0:
                    {leaves}
        result(model, scores)
    """
    plan = {"2.0": "USR2", "2.1": "USR2", "4.0": "USR2"}
    unedited.assert_as_plain(tmp_path, DATA + re.sub("(?m)^ {8}", "", text), plan)


BEGUN_AHEAD = {
    "enumerate": ("no workers", "enumerate(loader)"),
    "a progress bar": ("persistent workers beneath a generator", "tqdm(enumerate(loader), disable=True)"),
    "a loader of each epoch": ("no workers", "enumerate(DataLoader(Photos(), 3, shuffle=True))"),
    "zip and map": (
        "workers",
        "enumerate(map(sum, zip(loader, DataLoader(torch.ones(999, 4), 3, shuffle=True))))",
    ),
}


@pytest.mark.parametrize("case", long_but(BEGUN_AHEAD, "a progress bar"))
@pytest.mark.long
def test_a_pass_that_begins_ahead_of_its_loop_seeks(tmp_path, case):
    loader, bar = BEGUN_AHEAD[case]
    loop = LOOP.replace(
        "for number, x in enumerate(WRAP(loader))", f"bar = {bar}\n    for number, x in bar"
    ).replace("optimizer, x", "optimizer, x + number / 99")
    assert_seeks(tmp_path, f"from tqdm import tqdm{DATA}{LOADERS[loader]}{loop}", PLAN | {"0.49": "USR2"})


ENDLESS = """
class Repeating:
    def __init__(self, sampler): self.sampler = sampler
    def __iter__(self):
        while True:
            yield from iter(self.sampler)
class Endless(DataLoader):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        object.__setattr__(self, "batch_sampler", Repeating(self.batch_sampler))
        self.iterator = super().__iter__()
    def __len__(self): return len(self.batch_sampler.sampler)
    def __iter__(self):
        for _ in range(len(self)):
            yield next(self.iterator)
loader, WRAP = Endless(Photos(), 3, shuffle=True, num_workers=WORKERS), lambda it: it
"""
PERSISTENT = "DataLoader(Photos(), {}, shuffle=True, num_workers=2, persistent_workers=True)"
REPLAYED = {
    "an endless sampler": ENDLESS.replace("WORKERS", "0") + LOOP,
    "an endless sampler and workers": ENDLESS.replace("WORKERS", "2") + LOOP,
    "cycle": f"loader, few = {PERSISTENT.format(3)}, {PERSISTENT.format(30)}"
    + LOOP.replace(
        "x in enumerate(WRAP(loader))", "(y, x) in enumerate(zip(itertools.cycle(few), loader))"
    ).replace("optimizer, x", "optimizer, x + y.mean()"),
    "islice": f"loader = {PERSISTENT.format(2)}"
    + LOOP.replace("WRAP(loader)", "itertools.islice(loader, 50)"),
}


@pytest.mark.long
@pytest.mark.parametrize("case", REPLAYED)
def test_other_wrappers_end_as_under_plain_python(tmp_path, case):
    unedited.assert_as_plain(tmp_path, DATA + REPLAYED[case], PLAN | {"0.49": "USR2", "1.1": "USR2"})


SHARED = {
    "of a list": "iter(list(enumerate(torch.randn(99, 3, 4))))",
    "enumerate": "enumerate(list(torch.randn(99, 3, 4)))",
    "around a loader": "enumerate(DataLoader(Photos(), 2, shuffle=True))",
}
IN_PARTS = """
held = dict(bar={})
{} = held["bar"]
for epoch in range(3):
    for number, x in {}:
        {}
        train(model, optimizer, x + number / 99)
        tick(number)
        if number % 12 == 10:
            break
result(model)
"""
IN_THE_SECOND_PART = {"4": "USR2", "10": "USR2", "16": "KILL", "18": "USR2"}


@pytest.mark.parametrize("case", long_but(SHARED, "of a list"))
@pytest.mark.parametrize("holder", long_but(["bar", "held['bar']"], "bar"))
@pytest.mark.parametrize("takes_more", long_but([False, True], False))
@pytest.mark.long
def test_an_iterator_that_each_epoch_takes_a_part_of_goes_on(tmp_path, case, holder, takes_more):
    more = f"x = x + next({holder})[1]" if takes_more else ""
    text = IN_PARTS.format(SHARED[case], holder, holder, more)
    unedited.assert_as_plain(tmp_path, DATA + text, IN_THE_SECOND_PART)


@pytest.mark.long
def test_it_gives_items_twice_if_the_loop_keeps_the_iterator_that_the_restore_has_replaced(tmp_path):
    sabotage = "from resumer.training.restore import shared_iterators as it; it.holder_of = lambda *_: None"
    text = DATA + IN_PARTS.format(SHARED["of a list"], "bar", "bar", "")
    plain, disturbed = unedited.both(tmp_path, text, {"4": "USR2"}, SABOTAGE=sabotage)
    assert disturbed.results != plain.results


OWN_STATE = {
    "nodes": """
import torchdata.nodes as nodes
rows = torch.randn(150, 4)
node = nodes.SamplerWrapper(torch.utils.data.DistributedSampler(rows, 1, 0))
node = nodes.Mapper(nodes.Batcher(nodes.Mapper(node, rows.__getitem__), 3), torch.utils.data.default_collate)
loader = nodes.Loader(nodes.Prefetcher(node, 2))""",
    "StatefulDataLoader": """
from torchdata.stateful_dataloader import StatefulDataLoader
photos = Photos()
loader = StatefulDataLoader(photos, 3, shuffle=True)""",
    "a library's loader that begins with its first batch": """
__import__("io").FileIO(os.environ["HELPERS"] + "/lazy.py", "w").write(b'''
import torch
class Rows(torch.utils.data.IterableDataset):
    start = 0
    def __iter__(self):
        start, self.start = self.start, 0
        return (torch.rand(4) + number / 150 for number in range(start, 150))
class Loader(torch.utils.data.DataLoader):
    taken = 0
    def __iter__(self):
        self.taken = self.dataset.start
        for batch in super().__iter__():
            self.taken += len(batch)
            yield batch
    def state_dict(self):
        return dict(taken=self.taken)
    def load_state_dict(self, state):
        self.dataset.start = state["taken"]
''')
import lazy
loader = lazy.Loader(lazy.Rows(), 3)""",
}


@pytest.mark.long
@pytest.mark.parametrize("case", OWN_STATE)
def test_a_loader_with_a_true_state_uses_it(tmp_path, case):
    assert_seeks(tmp_path, DATA + OWN_STATE[case] + "; WRAP = lambda it: it" + LOOP, PLAN | {"0.49": "USR2"})


HUB = """
import datasets
rows = datasets.Dataset.from_dict(dict(index=range(150))).to_iterable_dataset(num_shards=3)
def encode(chunk):
    os.write(1, b"loaded\\n" * len(chunk["index"]))
    return dict(x=[[index / 150, 1.0, 2.0, 3.0 + EXTRA] for index in chunk["index"]])
seen, rng = [], random.Random(1)
stream = rows.filter(lambda row: row["index"] % 17).map(encode, batched=True, batch_size=20)
"""
HUB_LOOP = LOOP.replace("WRAP(loader)", "loader").replace(
    "optimizer, x", 'optimizer, torch.as_tensor(x["x"])'
)
HUB_LOADERS = {
    "in a DataLoader": 'loader = DataLoader(stream.with_format("torch"), 3)',
    "by itself": "loader = stream.batch(3)",
    "of two sources": "loader = datasets.interleave_datasets([stream, stream.skip(7)], [0.9, 0.1], seed=1).batch(3)",
}


@FRAMEWORKS
@pytest.mark.long
@pytest.mark.parametrize("case", HUB_LOADERS)
def test_a_hugging_face_stream_goes_on_from_its_state(tmp_path, case):
    text = DATA + HUB.replace("EXTRA", "0") + HUB_LOADERS[case] + HUB_LOOP
    plan = {"0.40": "USR2", "0.41": "USR2", "1.46": "USR2", "2.20": "KILL"}
    assert_seeks(tmp_path, text, plan, in_flight=100 if "two" in case else 50)


@FRAMEWORKS
@pytest.mark.long
@pytest.mark.parametrize("extra", ["random.random()", "rng.random()", "len(seen.append(1) or seen) / 99"])
def test_a_hugging_face_stream_whose_map_draws_or_remembers_is_replayed(tmp_path, extra):
    text = DATA + HUB.replace("EXTRA", extra) + HUB_LOADERS["in a DataLoader"] + HUB_LOOP
    _, disturbed = unedited.assert_as_plain(tmp_path, text, {"1.9": "USR2"})
    assert "replaying 10 batches" in disturbed.log


RESIZED = """
import os, sys, torch, resumer, signal
torch.distributed.init_process_group("gloo")
run = resumer.start(reseed=False, run_dir=sys.argv[1], resize="inexact", prove=False)
data = torch.arange(48.0)
sampler = torch.utils.data.DistributedSampler(data)
loader = torch.utils.data.DataLoader(data, 2, sampler=sampler, num_workers=1)
def wrapped(loader):
    yield from loader
for epoch in run.epochs(2):
    sampler.set_epoch(epoch)
    for x in run.batches(WRAP(loader)):
        print("seen", epoch, *map(int, x))
        if run.step in (9, 12):
            signal.raise_signal(signal.SIGUSR1)
        torch.distributed.barrier()
"""


@pytest.mark.parametrize("wrap", long_but(["wrapped", "(lambda it: it)"], "wrapped"))
def test_after_a_resize_no_sample_is_repeated_or_dropped(tmp_path, wrap):
    (tmp_path / "train.py").write_text(RESIZED.replace("WRAP", wrap))
    attempts = ranks.until_done(tmp_path / "train.py", [3, 2], case={}, args=[str(tmp_path / "run")])
    lines = re.findall(r"(?m)^seen 1 (.*)", "\n".join(attempt.log for attempt in attempts))
    assert len(attempts) == 3
    assert collections.Counter(map(int, " ".join(lines).split())) == dict.fromkeys(range(48), 1)


def test_a_long_replay_is_announced_in_the_first_attempt(tmp_path):
    text = """
        from resumer.training.data import native
        native.ESTIMATE_SECONDS = 0
        def rows():
            for x in batches(40):
                time.sleep(0.02)
                yield x * 2
        model, optimizer = network()
        for x in rows():
            train(model, optimizer, x)
    """
    limit = "from resumer.rundir import records; records.Settings.time_limit = property(lambda _: 1, lambda *_: 0)"
    assert "loads it again for about" in unedited.run(tmp_path, text, {}, SABOTAGE=limit).log


SHUFFLED = """
rows = [(f"text number {number}" * 9, [number % 7]) for number in range(20_000)]
model, optimizer = network()
for epoch in range(3):
    random.shuffle(rows)
    for number in range(4):
        text, label = rows[number]
        train(model, optimizer, torch.full((2, 4), len(text) / 99 + label[0] + rows[-1][1][0]))
        CHANGE
        tick(epoch, number)
result(model)
"""


@pytest.mark.parametrize("change", long_but({"pass": 0, "rows[-1][1][0] += 1": 0}, "pass"))
def test_a_shuffled_list_is_stored_as_its_order_unless_a_row_changes(tmp_path, change):
    plan = {"0.1": "USR2", "1.2": "KILL", "2.1": "USR2"}
    _, disturbed = unedited.assert_as_plain(tmp_path, SHUFFLED.replace("CHANGE", change), plan)
    sizes = list(map(float, re.findall(r"saved step \d+ \(([\d.]+) MB", disturbed.log)))
    assert (max(sizes) < 0.3) == (change == "pass")


@pytest.mark.long
def test_a_cache_that_makes_up_most_of_a_checkpoint_is_named(tmp_path):
    text = """
    model, optimizer = network()
    features = {}
    for number in range(4):
        features[number] = np.zeros(3_000_000)
        train(model, optimizer, torch.ones(2, 4))
    """
    assert unedited.run(tmp_path, text, {}).log.count('ignore: ["features"]') == 1
