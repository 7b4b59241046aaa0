"""Forks, changed hyperparameters, the best checkpoint and pruning, through the real command."""

import json
import shutil

import pytest
import torch

import resumer
from tests.support import idioms, ranks, toy
from tests.support.project import contents

SCRIPT = """
import argparse, os, torch, resumer
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float), parser.add_argument("--out")
args, run = parser.parse_args(), resumer.start(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.AdamW(model.parameters(), args.lr)
loader, name = torch.utils.data.DataLoader(torch.randn(16, 4), 4, shuffle=True), run.id
run.track(model=model, optimizer=optimizer)
for epoch in run.epochs(3):
    for x in run.batches(loader):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        run.log(loss=loss, lr=optimizer.param_groups[0]["lr"], val=abs(run.step - 4))
        if run.step == 4 and run.rank == 0: torch.save(model.module.state_dict(), f"{args.out}/evaluated.pt")
if run.rank == 0: open(f"{args.out}/{os.environ['LABEL']}", "w").write(name)
"""


def logged(run, name):
    return [json.loads(line)[name] for line in (run / "metrics.jsonl").read_text().splitlines()]


def rank_files(run):
    return [path.read_bytes() for path in sorted(max(run.glob("checkpoints/step-*")).glob("rank-*"))]


@pytest.mark.long
def test_a_week_with_one_run(project):
    (project.folder / "train.py").write_text(SCRIPT)
    saving = {"every": "2 steps", "keep": 2, "keep_every": 6, "keep_best": "min val"}
    args, env = "--lr 0.01 --out <run_dir>", {"LABEL": "by-<name>"}
    project.job(script="train.py", args=args, env=env, checkpoint=saving).submit()
    parent, replay, cool = (project.folder / "runs" / name for name in ("job", "replay", "cool"))

    listed = json.loads(project.resumer("checkpoints", "job", "--json").stdout)
    assert [(each["step"], each["best"]) for each in listed] == [
        (5, True),
        (6, False),
        (10, False),
        (12, False),
    ]
    project.resumer("export", "job", "--step", "best", "--to", "best.pt")
    for weights in (torch.load(project.folder / "best.pt"), resumer.load(parent, step="best")["model"]):
        assert torch.equal(weights["weight"], torch.load(parent / "evaluated.pt")["weight"])
    assert (
        "`resumer fork" in project.resumer("import", "job.yaml", "--from", listed[0]["path"], status=2).stderr
    )

    before, expected = contents(parent), (rank_files(parent), logged(parent, "loss"))
    project.resumer("fork", "job", replay, "--step", "best")
    project.resumer("fork", "job", cool, "--step", "6", "--set", "args=--lr 0.001 --out <run_dir>")
    assert "exists" in project.resumer("fork", "job", cool, status=2).stderr
    status = project.status("replay")
    assert (status["state"], status["step"], status["forked_from"]["step"]) == ("paused", 5, 5)
    assert status["id"] != status["forked_from"]["id"] == project.status()["id"]
    assert logged(replay, "loss") == expected[1][:5]
    assert (replay / "checkpoints/step-000000005/rank-00000.safetensors").stat().st_nlink == 2
    project.resumer("resume", "cool")
    assert logged(cool, "lr") == [0.01] * 6 + [0.001] * 6 and (cool / "by-cool").exists()
    assert resumer.load(cool)["optimizer"]["state"][0]["step"] == 12
    assert project.status("cool")["unrestored"] == []
    assert contents(parent) == before

    (mine := parent / "checkpoints/step-000000010/notes").touch()
    held = project.status()["checkpoint_bytes"]
    assert "nothing to remove" in project.resumer("prune", "job").stdout
    mine.unlink()
    assert "would remove step-000000010:" in project.resumer("prune", "job", "--dry-run").stdout
    assert project.status()["checkpoint_bytes"] == held
    project.resumer("prune", "job")
    assert toy.steps_saved(parent) == [5, 6, 12] and project.status()["checkpoint_bytes"] < held
    project.resumer("prune", "job", "--all")
    assert toy.steps_saved(parent) == [12]

    shutil.rmtree(parent)
    project.resumer("resume", "replay")
    assert (rank_files(replay), logged(replay, "loss")) == expected
    assert project.status("replay")["exact"] is True
    assert "forked from step 5 of job" in project.resumer("status", "replay").stdout
    assert [each["name"] for each in json.loads(project.resumer("status", "--json").stdout)] == [
        "replay",
        "cool",
    ]
    project.resumer("report", "replay", "cool", "--output", "page.html")
    page = (project.folder / "page.html").read_text()
    assert "Forked from step 6 of job" in page and 'aria-label="loss of all runs"' in page


SCHEDULED = """
    run, model, _, loader = start(allow_changes=os.environ.get("ALLOW", "").split())
    optimizer = torch.optim.AdamW(model.parameters(), float(os.environ["LR"]))
    kinds = torch.optim.lr_scheduler
    stages = [kinds.LinearLR(optimizer, 0.1, total_iters=3), kinds.CosineAnnealingLR(optimizer, int(os.environ["END"]))]
    scheduler = kinds.SequentialLR(optimizer, stages, [3])
    run.track(model=model, optimizer=optimizer, scheduler=scheduler)
    for step in run.steps(10):
        run.log(lr=optimizer.param_groups[0]["lr"])
        train(run, model, optimizer, *loader.dataset[:4])
        scheduler.step()
    result(model)
"""
OLD, NEW = {"LR": "0.01", "END": "7"}, {"LR": "0.1", "END": "20"}


@pytest.mark.parametrize(
    ("allow", "winner", "said"), [("", OLD, "checkpoint's value wins"), ("hyperparameters", NEW, "holds")]
)
@pytest.mark.long(from_case=1)
def test_changed_hyperparameters_say_which_value_wins(tmp_path, allow, winner, said):
    idioms.run(tmp_path / "calm", SCHEDULED, 1, **winner)
    ranks.launch(idioms.write(tmp_path, SCHEDULED), 1, env={**OLD, "STOPS": "[5]"})
    resumed = idioms.run(tmp_path, SCHEDULED, 1, stops=[8], ALLOW=allow, **NEW)
    assert logged(tmp_path / "run", "lr")[5:] == logged(tmp_path / "calm/run", "lr")[5:]
    assert (
        "optimizer's lr was 0.01, and the script now gives 0.1" in resumed.logs[0] and said in resumed.logs[0]
    )
    assert "T_max was 7" in resumed.logs[0] and ("lr was" in resumed.logs[1]) == (not allow)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("run.log(val_los=1); step()", "are close: val_los"),
        ("run.log(val_loss=1); step()", "before the optimizer's step"),
    ],
)
def test_what_keeps_the_best_from_being_saved_is_said(tmp_path, line, said):
    text = f"""
        from resumer.rundir.records import Settings
        Settings.of = lambda job: Settings(keep_best="min val_loss")
        run, model, optimizer, loader = start()
        run.track(model=model, optimizer=optimizer)
        step = lambda: train(run, model, optimizer, *loader.dataset[:4])
        for _ in run.steps(2):
            {line}
        result(model)
    """
    assert said in idioms.run(tmp_path, text, 1).logs[0]


@pytest.mark.long
def test_an_active_runs_newest_checkpoint_is_never_pruned(project):
    submit = project.job(
        {"hold": [6]}, procs_per_node=1, checkpoint={"every": "2 steps", "background": False}
    ).start()
    project.holding(6, 1)
    project.resumer("prune", "job", "--keep", "0", "--all")
    assert toy.steps_saved(project.run.path) == [4]
    project.release(6)
    assert submit.wait(100) == 0
