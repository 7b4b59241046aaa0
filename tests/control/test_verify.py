"""`resumer verify` finds planted faults."""

import json

import pytest

from resumer.exactness import compare
from resumer.files import sandbox
from resumer.rundir.layout import RunDir
from tests.support import ranks
from tests.support.project import contents, copy_examples


def verify(project, status, *args):
    verdict = json.loads(project.resumer("verify", "job.yaml", "--json", *args, status=status).stdout)
    assert not (project.folder / "runs").exists()
    return verdict


def test_a_sound_job_is_identical_after_a_stop_an_epochs_end_and_a_kill(project):
    verdict = verify(project.job({"seed": None, "schedule": "step"}), 0, "--local")
    assert verdict["identical"] and verdict["steps"] == 12
    assert [(each["reason"], each["step"]) for each in verdict["interruptions"]][:2] == [
        ("preempted", 3),
        ("preempted", 4),
    ]
    assert verdict["interruptions"][2]["reason"] == "crashed"


@pytest.mark.long
def test_a_job_that_is_not_deterministic_is_told_from_one_that_resumes_badly(project):
    said = (
        project.job({"clock": True}, procs_per_node=1)
        .resumer("verify", "job.yaml", "--local", "--steps", "4", status=1)
        .stdout
    )
    assert "not deterministic even uninterrupted. It first does at step 1, on rank 0" in said
    assert "stage  batch" in said and "the clock" in said
    verdict = verify(
        project.job({"private_counter": 0, "ignore": ["counter"]}, procs_per_node=1),
        1,
        "--local",
        "--steps",
        "4",
    )
    assert (verdict["result"], verdict["difference"]["stage"]) == ("resume_differs", "local gradient")


@pytest.mark.long
def test_on_slurm_with_a_resize(lab):
    copy_examples(lab.folder, "elastic.yaml")
    verdict = verify(lab, 0, "--steps", "8")
    assert verdict["identical"] and verdict["world_size"] == 12
    assert (verdict["interruptions"][0]["reason"], verdict["interruptions"][0]["processes_after"]) == (
        "paused",
        2,
    )


@pytest.mark.long
def test_lightning_with_early_stopping(project):
    copy_examples(project.folder, "lightning.yaml")
    script = project.folder / "with_lightning.py"
    stopping = "callbacks=[__import__('lightning').pytorch.callbacks.EarlyStopping('val_loss', patience=99), "
    assert "callbacks=[" in script.read_text()
    script.write_text(script.read_text().replace("callbacks=[", stopping))
    verdict = verify(project, 0, "--local", "--set", "procs_per_node=1")
    assert verdict["identical"] and len(verdict["interruptions"]) == 3


@pytest.mark.parametrize(
    ("case", "rank", "stage", "name", "fix"),
    [
        (
            {"private_generator": True, "ignore": ["private"]},
            0,
            "random generator",
            "private",
            "do not ignore",
        ),
        ({"private_counter": 2, "ignore": ["counter"]}, 2, "local gradient", "model.", "run.ignore"),
        ({"schedule": "step", "off": "scheduler"}, 0, "optimizer state", "lr", "run.ignore"),
        ({"clock": True}, 0, "batch", "batch.0", "depend only on its index"),
        ({"exact_reduction": False}, 0, "reduced gradient", "model.", "exact_reduction"),
        ({"off": "random_state"}, 0, "random generator", "python", "before the loop"),
    ],
)
@pytest.mark.long(from_case=1)
def test_the_right_stage_is_named(tmp_path, case, rank, stage, name, fix):
    traces, plain = [], {"steps": 6, "epoch_batches": 6}
    for folder, script in (("calm", plain), ("run", {**plain, "stop_at": 3})):
        ranks.until_done(
            "toy.py",
            case={**case, "run_dir": str(tmp_path / folder)},
            env={"RESUMER_PROBE": json.dumps(script)},
        )
        traces.append(compare.read(RunDir(tmp_path / folder)))
    found = compare.first_difference(*traces, resumed=True)
    assert (found.step, found.rank, found.stage) == (1 if "clock" in case else 4, rank, stage)
    assert name in found.name and fix in found.fix
    assert stage == "random generator" or found.size > 0
    assert stage != "reduced gradient" or found.size < 1e-6


WRITER = """
import json, os, pathlib, shutil, subprocess, torch, safetensors.torch, resumer
run = resumer.start(0)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
run.track(model=model, optimizer=optimizer)
counter = (number for number in range(99))
os.makedirs("out/logs", exist_ok=True)
for step in run.steps(100):
    model(torch.randn(2)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    if next(counter) == 50:
        break
    torch.save(model.state_dict(), "out/ckpt.pt")
    safetensors.torch.save_file(model.state_dict(), "out/model.safetensors")
    assert torch.load("out/ckpt.pt", mmap=True)["bias"] == model.bias
    assert safetensors.torch.load_file("out/model.safetensors")["bias"] == model.bias
    pathlib.Path(f"out/logs/{step}.txt").write_text("new")
    pathlib.Path("out/mark").touch()
    assert os.path.exists("out/mark")
    shutil.rmtree("out/old", ignore_errors=True)
    subprocess.run("echo child > out/notes.txt", shell=True)
"""


@pytest.mark.long
def test_trials_change_no_file_and_name_a_generator_whose_loss_they_never_feel(project, own_home):
    project.job(script="writer.py", procs_per_node=1)
    (project.folder / "writer.py").write_text(WRITER)
    (project.folder / "out/old").mkdir(parents=True)
    for name in ("ckpt.pt", "model.safetensors", "notes.txt", "old/kept"):
        (project.folder / "out" / name).write_text("weeks of work")
    if not sandbox.has_landlock():
        (project.folder / "out/notes.txt").write_text("child\n")
    before = contents(project.folder)
    done = project.resumer("verify", "job.yaml", "--local", "--json", "--steps", "6", status=1)
    assert contents(project.folder) == before and not list(own_home.rglob("runs.jsonl"))
    assert "cannot be made sure of" in done.stderr.splitlines()[0]
    verdict = json.loads(done.stdout)
    assert (verdict["result"], verdict["identical"], verdict["difference"]) == ("not_restored", False, None)
    assert [text.split()[0] for text in verdict["unrestored"]] == ["counter"]


UNSEEDED = """
import random, numpy, torch
torch.manual_seed(0)
unused = numpy.random.default_rng()
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.Adam(model.parameters())
for step in range(100):
    (model(torch.randn(2)) * {scale}).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("scale", "blamed"), [("1", None), ("unused.random()", "unused"), ("random.random()", None)]
)
def test_an_unseeded_generator_is_blamed_only_if_the_script_draws_from_it(project, scale, blamed):
    (project.folder / "train.py").write_text(UNSEEDED.format(scale=scale))
    project.job(script="train.py", port=True, procs_per_node=1)
    verdict = verify(project, int(bool(blamed)), "--local", "--steps", "4")
    assert (verdict["difference"] or {}).get("name") == blamed
