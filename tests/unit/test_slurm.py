"""What resumer asks of Slurm, and what it makes of the answers, with no cluster."""

import errno
import json
import os
import signal
import time

import pytest

from resumer.cli import doctor
from resumer.control.status import SparingSlurm, status_of, statuses
from resumer.errors import InputError
from resumer.ipc.messages import Ended, Exited, Hello, RankReport, Signal
from resumer.job import gpus
from resumer.job.load import load, load_recorded
from resumer.job.render import render
from resumer.rundir import files
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Attempt, Submission
from resumer.schedulers.evaluations import Dispatcher
from resumer.schedulers.slurm import cluster, commands, queue
from resumer.schedulers.slurm.batch import Batch
from resumer.schedulers.slurm.options import step_command
from resumer.supervisor.monitor import Monitor


@pytest.fixture
def job_of(tmp_path):
    def job_of(text):
        (tmp_path / "job.yaml").write_text(f"script: train.py\n{text}")
        return load(tmp_path / "job.yaml").job

    return job_of


@pytest.mark.parametrize(
    ("text", "count", "options"),
    [
        ("gpus_per_node: a100:2", 2, {"gpus-per-node": "a100:2", "cpus-per-task": "2"}),
        (
            "gpus_per_node: 2\nslurm: {gres: 'lscratch:10'}",
            2,
            {"gpus-per-node": "2", "gres": "lscratch:10", "cpus-per-task": "2"},
        ),
        ("slurm: {gres: 'lscratch:10,gpu:a100:4'}", 4, {"gres": "lscratch:10,gpu:a100:4"}),
        ("slurm: {gres: gpu}", 1, {"gres": "gpu"}),
        ("slurm: {gres: 'gpu:h100'}", 1, {"gres": "gpu:h100"}),
        ("procs_per_node: 4\nslurm: {gpus-per-task: 1}", 4, {"gpus-per-node": "4", "cpus-per-task": "4"}),
        (
            "procs_per_node: 2\nslurm: {tres-per-task: gres/gpu=1}",
            2,
            {"gpus-per-node": "2", "cpus-per-task": "2"},
        ),
        ("nodes: 2\nslurm: {gpus: 'v100:8'}", 4, {"gpus-per-node": "v100:4"}),
        ("nodes: 2\nslurm: {gpus: 3}", None, {"gpus": "3"}),
        ("gpus_per_node: 2\nslurm: {cpus-per-gpu: 6}", 2, {"gpus-per-node": "2", "cpus-per-task": "12"}),
    ],
)
def test_gpus_are_requested_counted_and_required_in_any_spelling(job_of, tmp_path, text, count, options):
    (tmp_path / "recorded.yaml").write_text(render(job := job_of(text)))
    assert load_recorded(tmp_path / "recorded.yaml") == job
    job = load_recorded(tmp_path / "recorded.yaml")
    assert gpus.are_wanted(job) and gpus.per_node(job) == count
    asked = Batch(job, [RunDir(job.run_dir)], "ticket").options()
    about_devices = {k: v for k, v in asked.items() if k.startswith(("g", "cpus", "tres"))}
    assert about_devices == {"cpus-per-task": "1", **options}


def test_other_resources_are_no_gpus(job_of):
    assert not gpus.are_wanted(job_of("slurm: {gres: 'lscratch:10,gpumem:4'}"))


def test_under_pyxis_the_supervisor_runs_in_the_container(job_of):
    command = step_command(
        job_of("srun: {container_image: a.sqsh, container-writable: true}"), 2, ["-m", "x"]
    )
    assert {"--container-image=a.sqsh", "--container-writable"} <= set(command) and command[-3] == "python3"
    with pytest.raises(InputError, match="does not set itself"):
        job_of("srun: {ntasks: 8}")


def test_variables_in_paths_are_expanded_unless_the_run_exists_as_written(job_of, tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch/me")
    job = job_of("run_dir: $SCRATCH/x\npython: ${ENV}/bin/python\nenv: {ENV: /envs/a}")
    assert (str(job.run_dir), job.python) == ("/scratch/me/x", "/envs/a/bin/python")
    with pytest.raises(InputError, match=r"run_dir: \$NOWHERE is not set"):
        job_of("run_dir: $NOWHERE/x")
    RunDir(tmp_path / "$SCRATCH/x").create("x")
    assert job_of("run_dir: $SCRATCH/x").run_dir == tmp_path / "$SCRATCH/x"


@pytest.mark.parametrize("style", ["|", ">", "|-"])
def test_a_backslash_continues_a_line_of_args(job_of, style):
    text = f"args: {style}\n  --a 1 \\\n  --b 'x\\ y' \\ \n  --c p\\ q\n"
    assert job_of(text).args == ("--a", "1", "--b", "x\\ y", "--c", "p q")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("afterok:12(unfulfilled),afterany:7_*(unfulfilled)", "afterany:30,afterany:7"),
        ("afternotok:12(unfulfilled)?afterok:123(unfulfilled)", "afternotok:30?afterok:123"),
        ("afterok:12_3(unfulfilled)", None),
        ("(null)", None),
    ],
)
def test_a_dependency_is_moved_to_the_next_job(before, after):
    assert queue.rewritten_dependency(before, "12", "30", {"afterok": "afterany"}) == after


@pytest.fixture
def slurm(monkeypatch):
    """What each command prints. `asked` has the commands."""
    answers = {"squeue": "", "sacct": "", "scontrol": "ClusterName = here\n", "asked": []}
    monkeypatch.setattr(commands, "run", lambda c, **_: answers["asked"].append(c) or answers[c[0]])
    return answers


def submitted(folder, job_id="5", **facts):
    (run := RunDir(folder)).create("run")
    facts = {"cluster": "here", "user": os.getuid(), **facts}
    run.write_submission(Submission("s", "t", "slurm", time.time(), job_id=job_id, job_name="run", **facts))
    return run


def test_a_failure_stays_one_after_slurm_has_forgotten_the_job(slurm, tmp_path):
    run, slurm["squeue"] = submitted(tmp_path / "seen"), "5|FAILED|n1|None|run"
    error, slurm["squeue"] = status_of(run).error, ""
    assert (status_of(run).state, status_of(run).error) == ("failed", error) and "started on n1" in error
    assert status_of(submitted(tmp_path / "never seen")).state == "failed"


def test_another_users_private_job_is_not_taken_for_ended(slurm, tmp_path, monkeypatch):
    run = submitted(tmp_path, user=1001)
    monkeypatch.setattr(os, "getuid", lambda: 1002)
    assert status_of(run).state == "failed"
    slurm["scontrol"] += "PrivateData = jobs,usage\n"
    assert status_of(run).state == "pending" and "cannot be seen from here" in status_of(run).waiting_for


@pytest.mark.parametrize(("site", "queries"), [("", 3), ("ask_slurm_every: 2m", 1)])
def test_a_watch_asks_slurm_no_more_often_than_the_site_allows(slurm, tmp_path, own_home, site, queries):
    (own_home / "site.yaml").write_text(site)
    run, slurm["squeue"] = submitted(tmp_path), "5|PENDING||Priority|run"
    watch = SparingSlurm(0)
    assert [statuses([run], slurm=watch)[0].state for _ in range(3)] == ["pending"] * 3
    assert [command[0] for command in slurm["asked"]].count("squeue") == queries


def test_a_watch_does_not_ask_slurm_about_a_run_whose_lead_shows_life(slurm, tmp_path):
    run = submitted(tmp_path)
    run.new_attempt().write_record(Attempt(1, "s", time.time(), time.time(), processes=1, job_id="5"))
    assert (statuses([run], slurm=SparingSlurm(0))[0].state, slurm["asked"]) == ("running", [])


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("SchedulerParameters = defer,requeue_delay=7", "waits 7 s, by requeue_delay."),
        ("AuthInfo = cred_expire=300", "SchedulerParameters=requeue_delay shortens that."),
    ],
)
def test_doctor_says_how_long_a_requeued_job_waits(slurm, config, words):
    slurm["scontrol"] += config
    assert doctor.of_cluster(cluster.read())[0].detail.endswith(words)


@pytest.mark.parametrize(("own", "inherits"), [("", True), (", memory: 2G", False)])
def test_an_evaluation_with_its_own_memory_inherits_no_memory_per_cpu(
    job_of, tmp_path, monkeypatch, own, inherits
):
    job = job_of(f"slurm: {{mem-per-cpu: 1G}}\nafter_checkpoint: {{script: train.py, every: 2{own}}}")
    asked = []
    monkeypatch.setattr(Batch, "submit", lambda batch: asked.append(batch.job.slurm) or "6")
    Dispatcher(job, submitted(tmp_path / "run"), on_slurm=True)._submit(["true"], 2)
    assert ["mem-per-cpu" in slurm for slurm in asked] == [inherits]


def test_many_jobs_are_asked_for_by_their_user(slurm, tmp_path):
    runs = [submitted(tmp_path / name, name) for name in "56"]
    queue.Slurm().ask([(run, run.submission()) for run in runs])
    assert f"--user={os.getuid()}" in slurm["asked"][0]


@pytest.mark.parametrize("reported", [True, False], ids=["by its shell", "only by srun's TERM"])
def test_a_node_that_cannot_start_is_no_stop(reported):
    monitor = Monitor(2, "/run", signal.SIGUSR2, None)
    monitor.hear(0, Hello("n1", True))
    monitor.hear(*((1, Exited(127, "n2")) if reported else (0, Signal(signal.SIGTERM))))
    monitor.hear(0, Ended([RankReport(0, "n1")], None))
    monitor.supervisors_exited([0, 1], 0 if reported else 143, "", ["n1", "n2"])
    assert (monitor.ending().kind, monitor.ending().node) == ("bad_node", "n2")


def test_a_stale_handle_is_retried(tmp_path, monkeypatch):
    (path := tmp_path / "record.json").write_text(json.dumps([1]))
    errors, plain = [OSError(errno.ESTALE, "stale")] * 2, files.open_plain

    def open_plain(path):
        if errors:
            raise errors.pop()
        return plain(path)

    monkeypatch.setattr(files, "open_plain", open_plain)
    assert files.read_json(path) == [1]


def test_doctor_says_when_a_file_system_has_no_rename(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "replace", refuse)
    *_, rename = doctor.of_storage(tmp_path / "runs")
    assert not rename.ok and "another file system" in rename.detail and not list(tmp_path.iterdir())
