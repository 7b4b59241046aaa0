"""No limit on a size changes a result. Each test runs on both sides of one."""

import pytest

from tests.support import idioms
from tests.support.plain_loop import STEP, whole


@pytest.mark.parametrize("width", [8, 600])
def test_a_used_gradient_that_is_first_read_after_the_resume_comes_back(tmp_path, width):
    set_up = f"""
        model = nn.Sequential(nn.Linear(4, {width}), nn.Linear({width}, {width}), nn.Linear({width}, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
    """
    line = STEP.format("(nn.utils.clip_grad_norm_(model.parameters(), 1e9) if run.step == 5 else 1)")
    idioms.assert_exact(tmp_path, whole(set_up, line), count=1, stops=[5])


HARD_EXAMPLES = """
    run, model, optimizer, _ = start()
    rows = TensorDataset(torch.arange({size}), torch.randn({size}, 4), torch.randn({size}, 1))
    class Weighted:
        weights = [1.0] * {size}
        def __len__(self): return 16
        def __iter__(self): return iter(random.choices(range({size}), self.weights, k=16))
    sampler = {sampler}
    loader = DataLoader(rows, 4, sampler=sampler)
    {track}
    for epoch in run.epochs(3):
        for numbers, x, y in run.batches(loader):
            loss = train(run, model, optimizer, x, y)
            for number in numbers.tolist():
                sampler.weights[number] = {size} * loss
    result(model)
"""
TORCHS = "torch.utils.data.WeightedRandomSampler(torch.ones(len(rows)), 16)"
SAMPLERS = {
    "torch's": (TORCHS, ""),
    "tracked": (TORCHS, "run.track(weights=sampler.weights)"),
    "tracked whole": (TORCHS, "run.track(sampler=sampler)"),
    "a list in a class": ("Weighted()", ""),
}


@pytest.mark.parametrize("size", [16, 200_000])
@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.long(from_case=2)
def test_a_pass_is_drawn_again_from_the_weights_of_its_start(tmp_path, name, size):
    sampler, track = SAMPLERS[name]
    text = HARD_EXAMPLES.format(size=size, sampler=sampler, track=track)
    idioms.assert_exact(tmp_path, text, count=1, stops=[2, 3, 6])


def test_without_the_datas_inputs_large_weights_give_another_pass(tmp_path):
    off = "from resumer.training.data import reach; reach.inputs_of = lambda _: []"
    text = HARD_EXAMPLES.format(size=200_000, sampler=TORCHS, track="")
    idioms.assert_differs_without(off, tmp_path, text, count=1, stops=[6])


@pytest.mark.parametrize("size", [16, 300_000])
@pytest.mark.long(from_case=1)
def test_the_workers_of_a_resume_get_the_dataset_as_it_was_when_the_pass_began(tmp_path, size):
    set_up = f"""
        class Rows(Dataset):
            def __init__(self): self.targets = np.zeros({size}, "f4")
            def __len__(self): return 16
            def __getitem__(self, n): return torch.ones(4), self.targets[n : n + 1].copy()
        loader = DataLoader(rows := Rows(), 4, num_workers=1)
    """
    line = STEP.format(1) + "; rows.targets[12:16] += 1"
    idioms.assert_exact(tmp_path, whole(set_up, line), count=1, stops=[2, 6])


@pytest.mark.parametrize("size", [16, 300_000])
@pytest.mark.long(from_case=1)
def test_a_change_that_persistent_workers_never_saw_is_named(tmp_path, size):
    set_up = f"""
        class Rows(Dataset):
            def __init__(self): self.targets = np.zeros({size}, "f4")
            def __len__(self): return 16
            def __getitem__(self, n): return torch.ones(4), self.targets[n : n + 1].copy()
        loader = DataLoader(rows := Rows(), 4, num_workers=1, persistent_workers=True)
    """
    line = STEP.format(1) + "; rows.targets[12:16] += 1"
    idioms.assert_named(tmp_path, whole(set_up, line), "dataset.targets has changed", count=1, stops=[6])


@pytest.mark.parametrize("room", [0, 2**20])
def test_a_tensor_that_each_fetch_changes_is_saved_as_it_was_before_the_fetch(tmp_path, room):
    set_up = """
        class Counting(Dataset):
            fetched = torch.zeros(1)
            def __len__(self): return 16
            def __getitem__(self, n): return torch.ones(4), self.fetched.add_(0.1).clone()
        loader = DataLoader(Counting(), 4)
    """
    limit = (
        f"from resumer.training.components import script_objects; script_objects.MAX_COPIED_BYTES = {room}"
    )
    idioms.assert_exact(tmp_path, whole(set_up, STEP.format(1)), count=1, stops=[2, 6], SABOTAGE=limit)


@pytest.mark.parametrize("size", [3, 3000])
def test_generators_in_a_list_are_named(tmp_path, size):
    set_up = f"ticks = [(n for n in itertools.count(1)) for _ in range({size})]"
    text = whole(set_up, STEP.format("(next(ticks[-1]))"))
    idioms.assert_named(tmp_path, text, "ticks", "a generator", count=1, stops=[5])


@pytest.mark.parametrize("size", [3, 3000])
@pytest.mark.long(from_case=1)
def test_closures_in_a_list_come_back(tmp_path, size):
    set_up = f"""
        def counter():
            calls = []
            return lambda: calls.append(0) or len(calls)
        counters = [counter() for _ in range({size})]
    """
    idioms.assert_exact(tmp_path, whole(set_up, STEP.format("counters[-1]()")), count=1, stops=[5])


@pytest.mark.parametrize("size", [3, 30])
def test_a_librarys_table_of_counters_comes_back(tmp_path, size):
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "library.py").write_text(
        f"_calls = dict.fromkeys(range({size}), 0)\ndef draw():\n    _calls[0] += 1\n    return _calls[0]"
    )
    set_up = f"sys.path.append({str(packages)!r}); from library import draw"
    idioms.assert_exact(tmp_path, whole(set_up, STEP.format("draw()")), count=1, stops=[5])
