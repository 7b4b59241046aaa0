"""Scripts that are put together from common idioms at random, and stopped anywhere."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import idioms

# What each idiom adds before the loop, at an epoch's start and to a step, and the line that makes it exact.
STATE = {
    "counter": ("seen = 0", "", "seen += 1; y = y / seen", "run.track_variables('seen')"),
    "prefetch": (
        "ahead = torch.randn(4, 4)",
        "",
        "x, ahead = x + ahead, torch.randn(4, 4)",
        "run.track_variables()",
    ),
    "sum per epoch": (
        "",
        "total = 0.0",
        "total += y.sum().item(); y = y + total / 9",
        "run.track_variables()",
    ),
    "window": (
        "recent = collections.deque(maxlen=3)",
        "",
        "recent.append(y); y = sum(recent)",
        "run.track(recent=recent)",
    ),
    "generator": ("noise = random.Random(1)", "", "y = y + noise.random()", "run.track(noise=noise)"),
    "attribute": (
        "model.heat = 1.0",
        "model.heat *= 0.5",
        "y = y * model.heat",
        "run.track_variables('model.heat')",
    ),
    "scheduler": (
        "scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)",
        "",
        "scheduler.step()",
        "run.track(scheduler=scheduler)",
    ),
    "set once": ("boost = 1", "if epoch == 1: boost = 3", "y = y * boost", "run.track_variables('boost')"),
    "dropout": ("", "if epoch == 1: model.module[2].p = 0.5", "", "run.track_variables('model.module.2.p')"),
    "eval mode": ("", "if epoch == 1: model.module[2].eval()", "", ""),
    "second loader": (
        "other = itertools.cycle(batches(12))",
        "",
        "x = x + next(other)[0]",
        "other = run.stream(batches(12))",
    ),
    "clock": ("began = time.time()", "", "print(time.time() - began)", ""),
}
LOOPS = {
    "for x, y in run.batches(loader):": True,
    "for i, (x, y) in enumerate(tqdm(run.batches(loader)), 1):\n        y = y / i": True,
    "for i in run.steps(4):\n        x, y = torch.randn(4, 4), torch.randn(4, 1) * i": True,
    "for x, y in itertools.islice(run.batches(loader), 3):": False,
    "for i, (x, y) in zip(itertools.count(1), run.batches(loader)):\n        y = y / i": False,
}


def build(chosen, loop, in_function):
    parts = [STATE[name] for name in chosen]
    lines = ["run, model, optimizer, loader = start()", *(part[0] for part in parts)]
    lines += ["run.track(model=model, optimizer=optimizer)"]
    lines += [STATE[name][3] for name, fixed in chosen.items() if fixed]
    lines += ["for epoch in run.epochs(3):", *(f"    {part[1]}" for part in parts), f"    {loop}"]
    lines += [*(f"        {part[2]}" for part in parts), "        train(run, model, optimizer, x, y)"]
    text = "\n".join([*lines, "result(model, run.step)"])
    text = "def main():\n    " + text.replace("\n", "\n    ") + "\nmain()" if in_function else text
    return f"from tqdm import tqdm\n{text}"


@settings(max_examples=14)
@given(
    chosen=st.dictionaries(st.sampled_from(list(STATE)), st.booleans(), min_size=2, max_size=5),
    loop=st.sampled_from(list(LOOPS)),
    in_function=st.booleans(),
    stops=st.sets(st.integers(1, 8), min_size=1, max_size=2),
    count=st.sampled_from([3, 1]),
)
def test_none_that_differs_is_called_exact(tmp_path_factory, chosen, loop, in_function, stops, count):
    folder = tmp_path_factory.mktemp("script")
    calm, stopped = idioms.both(folder, build(chosen, loop, in_function), count, sorted(stops))
    assert stopped.results == calm.results or stopped.status.exact is not True
    if LOOPS[loop] and all(fixed or not STATE[name][3] for name, fixed in chosen.items()):
        assert (stopped.results, stopped.status.exact) == (calm.results, True), stopped.unrestored
