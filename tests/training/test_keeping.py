"""What a run keeps when saves fail or weights diverge, and what a fork changes."""

import json

import pytest
import torch

import resumer
from resumer.checkpoint.format.trees import State
from resumer.cli.main import main
from tests.support import idioms, ranks, toy
from tests.support.marks import FRAMEWORKS

DIVERGING = """
    run, model, optimizer, loader = start(every="2 steps", keep=2, on_divergence="ignore")
    run.track(model=model, optimizer=optimizer)
    for step in run.steps(12):
        x, y = loader.dataset[:4]
        train(run, model, optimizer, x, y * (float("nan") if step == 4 else 1))
    result(model)
"""


def test_the_newest_finite_checkpoint_stays_and_a_damaged_one_does_not_count(tmp_path, capsys):
    outcome = idioms.run(tmp_path, DIVERGING, 2)
    run = tmp_path / "run"
    assert toy.steps_saved(run) == [4, 10, 12]
    assert "Step 4 is the last finite one" in outcome.status.warnings[-1]
    newest = run / "checkpoints/step-000000012/rank-00001.safetensors"
    newest.write_bytes(newest.read_bytes()[:-300] + bytes(300))
    assert main(["prune", str(run)]) == 0
    assert toy.steps_saved(run) == [4, 10] and str(run) in capsys.readouterr().out


FULL_DISK = """
    from resumer.checkpoint.format import rankfile
    from resumer.rundir.records import Settings
    Settings.of = lambda job: Settings(keep_best="min loss", every_steps=4, keep=1)
    def write(path, metadata, *rest, plain=rankfile.write):
        if metadata["step"] == "3":
            raise OSError(28, "No space left on device")
        return plain(path, metadata, *rest)
    rankfile.write = write
    run, model, optimizer, loader = start()
    run.track(model=model, optimizer=optimizer)
    for step in run.steps(10):
        train(run, model, optimizer, *loader.dataset[:4])
        if loss := {1: 3.0, 3: 1.0, 6: 2.0}.get(step + 1):
            run.log(loss=loss)
            torch.save(model.module.state_dict(), f"evaluated-{loss}.pt")
    result(model)
"""


def test_after_a_failed_save_the_best_is_the_best_that_was_evaluated_and_saved(tmp_path):
    outcome = idioms.run(tmp_path, FULL_DISK, 1)
    best = resumer.load(tmp_path / "run", step="best")["model"]
    assert torch.equal(best["0.weight"], torch.load(tmp_path / "evaluated-2.0.pt")["0.weight"])
    assert "step 3 had the best loss so far" in outcome.logs[0]


SCHEDULED = """
    run, model, _, loader = start()
    optimizer = torch.optim.AdamW(model.parameters(), float(os.environ["LR"]), weight_decay=float(os.environ["WD"]))
    kinds = torch.optim.lr_scheduler
    main = kinds.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
    warmup = kinds.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 2))
    run.track(model=model, optimizer=optimizer, scheduler=main, warmup=warmup)
    for step in run.steps(12):
        run.log(lr=optimizer.param_groups[0]["lr"], decay=optimizer.param_groups[0]["weight_decay"])
        train(run, model, optimizer, *loader.dataset[:4])
        warmup.step() if step < 2 else main.step(1.0)
    result(model)
"""


def logged(run, name):
    return [json.loads(line)[name] for line in (run / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("parent", "fork", "factor", "decay"),
    [
        ({}, {"WD": "0.5"}, 1, 0.5),
        ({}, {"LR": "0.02"}, 2, 0.1),
        ({"LR": "0.9"}, {"LR": "0.9"}, 1, 0.1),
        ({"LR": "0.9"}, {"LR": "0.9", "WD": "0.5"}, 1, 0.5),
    ],
)
@pytest.mark.long(from_case=1)
def test_a_fork_changes_only_what_is_new_in_it(tmp_path, parent, fork, factor, decay):
    first = {"LR": "0.01", "WD": "0.1", "STOPS": "[3, 8]"}
    script = idioms.write(tmp_path, SCHEDULED)
    for env in (first, first | parent):
        ranks.launch(script, 1, env=env)
    assert main(["fork", str(tmp_path / "run"), str(tmp_path / "fork/run")]) == 0
    ranks.launch(script, 1, env=first | parent)
    ranks.launch(idioms.write(tmp_path / "fork", SCHEDULED), 1, env=first | fork | {"STOPS": "[]"})
    rates = logged(tmp_path / "run", "lr")[8:]
    assert rates[0] < 0.01
    assert logged(tmp_path / "fork/run", "lr")[8:] == [factor * rate for rate in rates]
    assert logged(tmp_path / "fork/run", "decay")[8:] == [decay] * 4


@FRAMEWORKS
def test_a_wrapped_optimizer_still_sees_the_rate_that_the_script_sets(tmp_path):
    text = """
        import lightning
        run, model, optimizer, loader = start(wrap=lambda model: model)
        model, optimizer = lightning.Fabric(accelerator="cpu", devices=1).setup(model, optimizer)
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(8):
            optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
            train(run, model, optimizer, *loader.dataset[:4])
        result(model)
    """
    idioms.assert_exact(tmp_path, text, 1, stops=[3])


def test_a_tensor_is_not_tied_to_one_that_was_freed():
    state = State()
    for number in range(50):
        for name in state.add(str(number), torch.full([5056], number)):
            state.tensors[name] = state.tensors[name].clone()  # As a capture does before a fetch
    assert [int(state.tensors[tree["tensor"]][0]) for tree in state.trees.values()] == list(range(50))


REPLAYING = """
    run, model, optimizer, _ = start()
    def rows():
        for number in range(8):
            if run.resumed and os.environ.get("IMPATIENT") and run.rank == 1:
                print("replayed", number)
                signal.raise_signal(signal.SIGTERM)
            yield torch.ones(4, 4) * number, torch.ones(4, 1)
    run.track(model=model, optimizer=optimizer)
    for x, y in run.batches(rows()):
        train(run, model, optimizer, x, y)
    result(model)
"""


def test_a_stop_does_not_wait_for_a_replay(tmp_path):
    script = idioms.write(tmp_path, REPLAYING)
    ranks.launch(script, 2, env={"STOPS": "[6]"})
    second = ranks.launch(script, 2, env={"IMPATIENT": "1"})
    assert second.codes == [ranks.STOPPED] * 2 and second.log.count("replayed") == 1
    assert (idioms.status(tmp_path).state, idioms.status(tmp_path).step) == ("paused", 6)
    assert idioms.run(tmp_path, REPLAYING, 2).results == idioms.run(tmp_path / "calm", REPLAYING, 2).results


def test_each_task_of_an_array_has_a_run_of_its_own(tmp_path):
    text = "run = resumer.start(0, run_dir=os.environ.get('RUN'))\nfor _ in run.steps(2): pass"
    script = idioms.write(tmp_path, text)
    for task in "01":
        assert ranks.launch(script, 1, env={"SLURM_ARRAY_TASK_ID": task}).codes == [0]
    assert sorted(path.name for path in (tmp_path / "runs").iterdir()) == ["train-0", "train-1"]
    shared = ranks.launch(script, 1, env={"SLURM_ARRAY_TASK_ID": "1", "RUN": "runs/train-0"})
    assert shared.codes == [1] and "is the run of array task 0" in shared.log
