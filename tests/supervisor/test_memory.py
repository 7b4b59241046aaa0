"""Checkpoints in the nodes' memory, and restarts on the same supervisors."""

import contextlib
import json
import os
from pathlib import Path

import psutil
import pytest

from tests.support import toy
from tests.support.slurm import finish, lab_do

ONLY_MEMORY = {"every": "never", "memory": "2 steps", "background": False}


def held(process):
    """The files of the tier that it has open, oldest first."""
    found = []
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found += [link] * os.readlink(link).startswith("/dev/shm/#")
    return sorted(found, key=lambda link: link.stat().st_mtime_ns)


def starts(project):
    return [(each["start_step"], each["tier"]) for each in project.status()["attempts"]]


def next_attempt(project, number, step):
    project.wait_for(lambda: len(project.run.attempt_numbers()) == number, f"attempt {number}")
    project.release(step)


def damage(link):
    with link.open("r+b") as file:
        file.seek(-40, os.SEEK_END)
        file.write(b"damage")


@pytest.mark.parametrize("shape", [{"nodes": 3}, {"procs_per_node": 3}])
@pytest.mark.long(from_case=1)
def test_crashes_restart_from_memory_on_the_same_supervisors_and_that_is_progress(project, shape):
    saving = {"every": "never", "memory": "1 steps"}
    project.job(
        {"kill": [4, 8], "ranks": [1], "workers": 1},
        checkpoint=saving,
        retries=1,
        setup=["echo once >> setups"],
        **shape,
    ).submit()
    (first, second, third) = starts(project)
    assert first == (0, None) and second in ((3, "memory"), (4, "memory"), (2, "memory"))
    assert third[0] >= 6 and third[1] == "memory"
    assert len((project.folder / "setups").read_text().split()) == shape.get("nodes", 1)
    project.assert_identical()
    project.assert_nothing_left()
    assert len(toy.steps_saved(project.run.path)) == 1
    (report,) = json.loads(project.resumer("report", "job", "--json").stdout)
    assert report["tiers"] == [{"attempt": number, "tier": "memory"} for number in (2, 3)]
    project.resumer("report", "job", "--output", "page.html")
    assert "<td>memory</td><td>2, 3</td>" in (project.folder / "page.html").read_text()


@pytest.mark.long
def test_the_loss_of_each_node_costs_no_saved_step_and_damage_one_generation(project):
    submit = project.job(
        {"hold": [3, 5, 7, 9, 11], "workers": 1, "persistent": True}, nodes=3, checkpoint=ONLY_MEMORY
    ).start()
    for node, step in enumerate((3, 5, 7)):
        project.holding(step)
        project.supervisors()[node].kill()
        next_attempt(project, node + 2, step)
    psutil.Process(project.holding(9)[0]).kill()
    next_attempt(project, 5, 9)
    rank = project.holding(11)[1]
    (worker,) = psutil.Process(rank).children()
    assert held(worker) == []
    files = held(project.supervisors()[1])
    # A rank keeps its own files open, to write over them later. It must hold no third generation.
    assert {link.stat().st_ino for link in held(psutil.Process(rank))} <= {
        link.stat().st_ino for link in files
    }
    assert len(files) == 2 * 3, "two generations, each of the node's own file, its partner's and the manifest"
    damage(files[-3]), damage(files[-2])
    psutil.Process(rank).kill()
    next_attempt(project, 6, 11)
    assert submit.wait(200) == 0, project.story()
    assert starts(project)[1:] == [(2, "disk"), (4, "disk"), (6, "disk"), (8, "memory"), (8, "memory")]
    assert "step 10 in memory is damaged" in project.resumer("logs", "job").stdout
    project.assert_identical()
    assert sorted(os.listdir(project.run.checkpoints)) == [
        f"step-{n:09}" for n in toy.steps_saved(project.run.path)
    ]


@pytest.mark.long
def test_a_stop_that_reaches_no_boundary_and_a_failed_run_keep_what_was_in_memory(project):
    script = """
import os, time, torch, resumer
run = resumer.start(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
frozen = torch.nn.Linear(600, 600).requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters())
run.track(model=model, frozen=frozen, optimizer=optimizer)
for step in run.steps(20):
    model(torch.randn(2, 4)).sum().backward()
    optimizer.step(), optimizer.zero_grad()
    if step == 5 and not run.resumed:
        (run.dir / "stuck").touch(), time.sleep(3600)
    assert step < 9
"""
    (project.folder / "stuck.py").write_text(script)
    submit = project.job(
        script="stuck.py", nodes=2, procs_per_node=2, retries=1, checkpoint=ONLY_MEMORY
    ).start()
    project.wait_for((project.run.path / "stuck").exists, "the long step")
    project.supervisors()[0].terminate()
    project.wait_for(lambda: toy.steps_saved(project.run.path) == [4], "the supervisors to write")
    assert project.status()["state"] == "running"
    for process in project.processes():
        with contextlib.suppress(psutil.Error):
            process.kill()
    submit.wait(100)
    project.submit(status=1)
    assert project.status()["checkpoint_step"] == 8 and project.reasons()[-1] == "crashed"
    project.resumer("checkpoints", "job", "--check")


@pytest.mark.long
def test_with_no_room_it_turns_itself_off(project):
    project.job(memory="10M", checkpoint=ONLY_MEMORY).submit()
    (warning,) = project.status()["warnings"]
    assert warning.startswith("checkpoint.memory is off") and "the job's memory has 0 MB to spare" in warning
    project.assert_identical()


@pytest.mark.parametrize("node", ["n1", "n3"])
@pytest.mark.long
def test_the_survivors_write_it_out_when_slurm_loses_a_node(lab, node):
    """n1 has the lead."""
    lab.job({"hold": [5]}, checkpoint=ONLY_MEMORY).submit()
    lab.holding(5)
    lab_do("crash", node)
    try:
        lab.wait_for(lambda: toy.steps_saved(lab.run.path) == [4], "the survivors to write")
    finally:
        lab_do("boot", node)
    lab.release(5)
    finish(lab)
    assert starts(lab)[-1] == (4, "disk")
    lab.assert_identical()
