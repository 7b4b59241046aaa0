"""Lightning, Transformers, Accelerate and FSDP2, each the real thing on three or more ranks."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import resumer
from resumer.cli.main import main
from resumer.exactness import compare
from resumer.rundir.layout import RunDir
from tests.support import ranks, snippets
from tests.support.project import copy_examples
from tests.support.slurm import finish, preempt

FAULTS = ("stop", "kill", "save", "ranks", "signal")


def finals(folder, count=3):
    found = {path.name: json.loads(path.read_text()) for path in Path(folder).glob("final-*")}
    assert len(found) == count
    return found


def assert_exact(script, tmp_path, count, **case):
    calm = {key: value for key, value in case.items() if key not in FAULTS}
    (reference,) = ranks.until_done(script, count, case={**calm, "run_dir": str(tmp_path / "calm")})
    results = ranks.until_done(script, count, case={**case, "run_dir": str(tmp_path / "run")})
    assert len(results) > 2
    assert "resumer: warning" not in reference.log + results[-1].log
    assert finals(tmp_path / "run", count) == finals(tmp_path / "calm", count)
    assert (tmp_path / "run/metrics.jsonl").read_text() == (tmp_path / "calm/metrics.jsonl").read_text() != ""


LIGHTNING = {
    "workers and a progress bar": {"workers": 1, "progress_bar": True, "signal": "SIGTERM"},
    "validation in mid-epoch": {"plateau": True, "trainer": {"val_check_interval": 3}},
    "accumulation": {"trainer": {"accumulate_grad_batches": 3}, "save": [5], "kill": [6], "stop": [2, 9]},
    "manual optimization": {"manual": True},
    "iterable": {"data": "stream", "trainer": {"max_steps": 11}},
    "weight averaging and early stopping": {"average": True, "early": True},
    "combined loaders": {
        "combined": True,
        "workers": 1,
        "persistent": True,
        "trainer": {"limit_train_batches": 3},
    },
}


@pytest.mark.parametrize("name", LIGHTNING)
@pytest.mark.long(from_case=1)
def test_lightning(tmp_path, name):
    count = 3 if name in ("accumulation", "manual optimization", "validation in mid-epoch") else 1
    assert_exact("lit.py", tmp_path, count, **{"stop": [2, 4, 7], **LIGHTNING[name]})


@pytest.mark.long
def test_a_finished_lightning_fit_makes_no_further_step_and_can_be_extended(tmp_path):
    for folder, epochs in (("calm", 3), ("run", 2), ("run", 2), ("run", 3)):
        ranks.until_done(
            "lit.py", case={"run_dir": str(tmp_path / folder), "trainer": {"max_epochs": epochs}}
        )
    assert finals(tmp_path / "run") == finals(tmp_path / "calm")


@pytest.mark.parametrize("without", [False, True])
@pytest.mark.long(from_case=1)
def test_the_callback_makes_lightnings_own_checkpoints_exact(tmp_path, without):
    case = {"passive": True, "without": without, "workers": 1}
    ranks.until_done("lit.py", case={**case, "run_dir": str(tmp_path / "calm")})
    ranks.until_done(
        "lit.py",
        case={**case, "run_dir": str(tmp_path / "run"), "ckpt_path": str(tmp_path / "calm/epoch=0.ckpt")},
    )
    assert (finals(tmp_path / "run")["final-0"] == finals(tmp_path / "calm")["final-0"]) != without
    assert not list(tmp_path.rglob("run.json"))
    assert (
        without
        or len(torch.load(tmp_path / "calm/epoch=0.ckpt", weights_only=True)["resumer_random_states"]) == 3
    )


@pytest.mark.long
def test_lightning_under_real_preemption(lab):
    shutil.copy(ranks.SCRIPTS / "lit.py", lab.folder)
    lab.job({"hold": [6], "workers": 1}, script="lit.py", retries=0).submit()
    lab.holding(6)
    preempt(lab)
    finish(lab)
    assert lab.reasons() == ["preempted", "completed"]
    ranks.until_done("lit.py", case={"workers": 1, "run_dir": str(lab.folder / "calm")})
    assert finals(lab.run.path) == finals(lab.folder / "calm")


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"lora": True, "arguments": {"dataloader_num_workers": 1}},
        # In 5.20 the short turn 4 makes no step, so no stop falls there, and the run has 13 turns.
        {"data": "stream", "arguments": {"max_steps": 10}, "stop": [3, 4, 6, 11]},
    ],
    ids=["full", "LoRA", "iterable"],
)
@pytest.mark.long(from_case=1)
def test_transformers(tmp_path, case):
    assert_exact("hub.py", tmp_path, 1 if case.get("lora") else 3, **{"stop": [4, 6], **case})


@pytest.mark.long
def test_exported_weights_load_with_from_pretrained(tmp_path):
    from transformers import AutoModelForCausalLM

    ranks.until_done("hub.py", 1, case={"run_dir": str(tmp_path)})
    assert main(["export", str(tmp_path), "--to", str(tmp_path / "pretrained/model.safetensors")]) == 0
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "pretrained", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    saved = resumer.load(tmp_path)["model"]
    assert all(torch.equal(value, saved[key]) for key, value in model.state_dict().items())


def example(tmp_path, name, folder):
    """A copy, since a script with no run_dir puts its run beside itself."""
    copy_examples(tmp_path / folder)
    return tmp_path / folder / f"{name}.py", RunDir(tmp_path / folder / "runs" / name)


@pytest.mark.parametrize(
    ("name", "count", "args"),
    [("with_accelerate", 3, []), ("with_fsdp", 3, []), ("with_fsdp", 4, ["--replicas", "2"])],
    ids=["Accelerate", "FSDP2", "FSDP2 on a two-dimensional mesh"],
)
@pytest.mark.long(from_case=1)
def test_the_examples_resume_exactly(tmp_path, name, count, args):
    traces, plain = [], {"steps": 11, "epoch_batches": 99}
    for folder, script in (("calm", plain), ("run", {**plain, "stop_at": 3, "stop_after_epoch": True})):
        path, run = example(tmp_path, name, folder)
        results = ranks.until_done(path, count, case={}, args=args, env={"RESUMER_PROBE": json.dumps(script)})
        traces.append(compare.read(run))
    assert len(results) == 3 and "resumer: warning" not in results[-1].log
    assert len(traces[0]) == 11 * count and "weights" in traces[0][0].stages
    assert compare.first_difference(*traces, resumed=True) is None


SHARDED = """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
    run = resumer.start(0, resize="inexact")
    model = nn.Sequential(nn.Linear(7, 8), nn.Linear(8, 4), nn.Linear(4, 1))
    if "TENSOR" in os.environ:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        fully_shard(model, mesh=mesh["data"])
    else:
        fully_shard(model, mesh=init_device_mesh("cpu", (run.world_size,)))
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    run.track(model=model, optimizer=optimizer)
    def whole():
        moments = {f"moment {n}": optimizer.state[p]["exp_avg"].full_tensor() for n, p in enumerate(model.parameters())}
        return {**{key: value.full_tensor() for key, value in model.state_dict().items()}, **moments}
    for step in run.steps(2):
        if step:
            assert all(torch.equal(*pair) for pair in zip(whole().values(), torch.load(f"{HERE}/truth.pt").values()))
            break
        model(torch.randn(3, 7)).sum().backward()
        optimizer.step()
        truth = whole()
        if run.rank == 0: torch.save(truth, f"{HERE}/truth.pt")
        stop()
"""


@pytest.mark.parametrize(("before", "after", "env"), [(3, 2, {}), (2, 5, {}), (4, 4, {"TENSOR": "1"})])
@pytest.mark.long
def test_shards_are_joined_on_load_and_cut_anew_on_a_resize(tmp_path, before, after, env):
    snippets.run(tmp_path, SHARDED, before, expect=ranks.STOPPED, env=env)
    truth, state = torch.load(tmp_path / "truth.pt"), resumer.load(tmp_path / "runs/script")
    assert all(torch.equal(value, truth[key]) for key, value in state["model"].items())
    assert torch.equal(state["optimizer"]["state"][0]["exp_avg"], truth["moment 0"])
    snippets.run(tmp_path, SHARDED, after, env=env)


@pytest.mark.long
def test_tensorboard_and_weights_and_biases_continue_as_one_run(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    path, run = example(tmp_path, "with_trackers", "run")
    probe = {"steps": 40, "epoch_batches": 99, "stop_at": 9}
    env = {"RESUMER_PROBE": json.dumps(probe), "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    assert len(ranks.until_done(path, 1, case={}, env=env)) == 2
    assert [
        event.step for event in EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("loss")
    ] == list(range(40))
    assert {file.name for file in run.path.glob("wandb/*/*.wandb")} == {f"run-{run.identity().id}.wandb"}
