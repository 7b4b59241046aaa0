"""Scripts with random object graphs and loops, stopped anywhere. RANDOM_SCRIPTS_SEED gives other ones."""

import os

import pytest
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

from tests.support import idioms

CLASSES = """
from tqdm import tqdm
class Box:
    def __init__(self, _inner): self._inner = _inner
class Slots:
    __slots__ = ("inner",)
    def __init__(self, inner): self.inner = inner
@dataclasses.dataclass
class Record:
    inner: object
Pair = collections.namedtuple("Pair", "inner other")
def closure(inner): return lambda: inner
def module(inner):
    made = nn.Identity()
    made.inner = inner
    return made
def ring(inner):
    made = [inner]
    made.append(made)
    return made
def turn(values):
    values.append(values[-1] * 0.9 + 0.3)
    return sum(values) / len(values)
"""

# How each is made, and an expression that changes it and gives a number.
LEAVES = [
    ("[1.0]", "turn({})"),
    ("collections.deque([1.0], 3)", "turn({})"),
    ("torch.ones(3)", "{}.mul_(0.9).sum().item()"),
    ("np.ones(3)", "float(np.multiply({0}, 0.9, out={0})[0])"),
    ("random.Random(1)", "{}.random()"),
    ("np.random.default_rng(1)", "{}.random()"),
    ("torch.Generator().manual_seed(1)", "torch.rand((), generator={}).item()"),
    ("Box(1.0)", "(setattr({0}, '_inner', {0}._inner * 0.9) or {0}._inner)"),
    ("Box(torch.ones(1))", "(setattr({0}, '_inner', {0}._inner * 0.9) or {0}._inner.item())"),
    ("collections.Counter()", "({0}.update([len({0})]) or 1 / len({0}))"),
    ("itertools.count(1)", "1 / next({})"),
    ("(n for n in (0.5,))", "(1 + sum({}))"),
    ("torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)", "({}.step() or 1)"),
]
UNSEEN = ("(1 / n for n in itertools.count(1))", "next({})")
# How each is made around another, and how that is reached.
HOLDERS = [
    ("[0, {}]", "{}[1]"),
    ("{{'key': {}}}", "{}['key']"),
    ("({},)", "{}[0]"),
    ("Box({})", "{}._inner"),
    ("Slots({})", "{}.inner"),
    ("Record({})", "{}.inner"),
    ("Pair({}, 2)", "{}.inner"),
    ("closure({})", "{}()"),
    ("module({})", "{}.inner"),
    ("ring({})", "{}[1][0]"),
]
MOMENTS = ["before the loop", "in each epoch", "in one epoch", "in one step"]
LOOPS = {
    "for x, y in run.batches(loader):": True,
    "for i, (x, y) in enumerate(tqdm(run.batches(loader)), 1):\n        y = y / i": True,
    "for i in run.steps(4):\n        x, y = torch.randn(4, 4), torch.randn(4, 1) * i": True,
    "for x, y in itertools.islice(run.batches(loader), 3):": False,
    "for i, (x, y) in zip(itertools.count(1), run.batches(loader)):\n        y = y / i": False,
}
GRAPH = st.tuples(
    st.sampled_from([*LEAVES, UNSEEN]),
    st.lists(st.sampled_from(HOLDERS), max_size=3),
    st.sampled_from(MOMENTS),
    st.booleans(),
)


def build(graphs, loop, in_function):
    before, in_epoch, in_step = [], [], []
    for number, ((made, change), holders, moment, has_alias) in enumerate(graphs):
        name = reached = f"graph{number}"
        for make, _ in holders:
            made = make.format(made)
        for _, reach in reversed(holders):
            reached = reach.format(reached)
        line = f"{name} = {made}" + f"; alias{number} = {reached}" * has_alias
        before.append(line)
        in_epoch += {"in each epoch": [line], "in one epoch": [f"if epoch == 1: {line}"]}.get(moment, [])
        in_step += [f"if run.step == 2: {line}"] * (moment == "in one step")
        in_step += [f"y = y * {change.format(each)}" for each in [reached, *[f"alias{number}"] * has_alias]]
        in_epoch += [f"shift = {change.format(reached)}"] * (number == 0)
    lines = ["run, model, optimizer, loader = start()", *before, "for epoch in run.epochs(3):"]
    lines += [*(f"    {each}" for each in in_epoch), f"    {loop}", *(f"        {each}" for each in in_step)]
    text = "\n".join(
        [*lines, "        train(run, model, optimizer, x, y + shift)", "result(model, run.step)"]
    )
    return CLASSES + (
        "def main():\n    " + text.replace("\n", "\n    ") + "\nmain()" if in_function else text
    )


@seed(int(os.environ.get("RANDOM_SCRIPTS_SEED", "0")))
@settings(max_examples=int(os.environ.get("RANDOM_SCRIPTS", "20")), phases=[Phase.generate])
@given(
    graphs=st.lists(GRAPH, min_size=2, max_size=5),
    loop=st.sampled_from(list(LOOPS)),
    in_function=st.booleans(),
    stops=st.sets(st.integers(1, 8), min_size=1, max_size=2),
)
@pytest.mark.long
def test_none_that_differs_is_called_exact(tmp_path_factory, graphs, loop, in_function, stops):
    folder = tmp_path_factory.mktemp("script")
    calm, stopped = idioms.both(folder, build(graphs, loop, in_function), 1, sorted(stops))
    assert stopped.results == calm.results or stopped.status.exact is not True
    if LOOPS[loop] and all(graph[0] != UNSEEN for graph in graphs):
        assert (stopped.results, stopped.status.exact) == (calm.results, True), stopped.unrestored
