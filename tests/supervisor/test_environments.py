"""The ranks' Python, containers, and a shared file system that stalls."""

import os
import site
import subprocess
import sys

import pytest

pytestmark = pytest.mark.cold

SAYS_ITS_PYTHON = "import sys; open('python', 'w').write(sys.prefix)"


def environment(project, *, with_torch):
    subprocess.run(
        [sys.executable, "-m", "venv", "--without-pip", folder := project.folder / ".env"], check=True
    )
    if with_torch:
        (packages,) = folder.glob("lib/*/site-packages")
        (packages / "ours.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")
    (project.folder / "says.py").write_text(SAYS_ITS_PYTHON)
    return {"script": "says.py", "procs_per_node": 1, "setup": [f"source {folder}/bin/activate"]}


@pytest.mark.long
def test_python_is_looked_up_after_setup_and_without_the_key_there_is_a_warning(project):
    keys = environment(project, with_torch=True)
    assert "set `python: python`" in project.job(**keys).submit().stdout
    assert (project.folder / "python").read_text() == sys.prefix and "setup leads to" in project.status()[
        "warnings"
    ][0]
    project.job(**keys, python="python").submit("--fresh")
    assert ((project.folder / "python").read_text(), project.status()["warnings"]) == (
        f"{project.folder}/.env",
        [],
    )


def test_a_python_without_torch_is_refused_before_any_rank_starts(project):
    error = project.job(**environment(project, with_torch=False), python="python").submit(status=1).stderr
    assert ".env/bin/python) cannot run the ranks: it has no torch" in error
    assert project.reasons() == ["refused"]


@pytest.mark.skipif(os.getuid() != 0, reason="it makes namespaces")
@pytest.mark.long
def test_a_container_with_its_own_process_ids_and_memory(project):
    own_memory = 'mount -t tmpfs none /dev/shm && exec "$@"'
    container = ["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", own_memory, "sh"]
    project.job({"sleep": [3], "ranks": [1]}, container=container, python=sys.executable, hang_timeout="8s")
    project.submit()
    assert project.reasons() == ["hung", "completed"]
    assert "rank 1 on local-0, which is at" in project.status()["attempts"][0]["error"]
    project.assert_identical()
    project.assert_nothing_left()


@pytest.mark.long
def test_variables_in_the_containers_command_are_filled_in_on_the_node(project):
    (project.folder / "says.py").write_text("import os; open('said', 'w').write(os.environ['SAID'])")
    keys = {"script": "says.py", "procs_per_node": 1, "python": sys.executable}
    container = ["env", "SAID=$FROM_SETUP ${FROM_ENV} ${ABSENT:-default} $$"]
    project.job(
        **keys, container=container, setup=["export FROM_SETUP=one"], env={"FROM_ENV": "two"}
    ).submit()
    assert (project.folder / "said").read_text() == "one two default $"
    error = project.job(**keys, container=container).submit("--fresh", status=1).stderr
    assert "container uses $FROM_SETUP, which is not set" in error


FIRST_LINE = """
import os
names = ("CUBLAS_WORKSPACE_CONFIG", "NCCL_ALGO", "SLURM_PROCID", "SAID")
open("said", "w").write(" ".join(os.environ.get(name, "unset") for name in names))
"""


@pytest.mark.parametrize(
    ("is_older", "expected"), [(False, ":4096:8 ^NVLS,NVLSTree unset one"), (True, "unset unset unset $WORD")]
)
@pytest.mark.long(from_case=1)
def test_kernels_variables_are_set_at_launch_and_an_older_run_keeps_its_way(project, is_older, expected):
    (project.folder / "says.py").write_text(FIRST_LINE)
    keys = {"container": ["env", "SAID=$WORD"], "python": sys.executable, "env": {"WORD": "one"}}
    project.job(script="says.py", procs_per_node=1, **keys)
    if is_older:
        project.as_older_run()
    project.submit()
    assert (project.folder / "said").read_text() == expected


STALLED = """
import json, os, threading, time, resumer
from resumer.rundir import layout
from resumer.training.records import metrics
from resumer.training.records import reporter
run, over = resumer.start(), threading.Event()
reporter.FLUSH_SECONDS = 0

def stall(owner, name):
    plain = getattr(owner, name)
    setattr(owner, name, lambda *args, **more: over.wait() and plain(*args, **more))

for step in run.steps(300):
    if step == 0:
        stall(layout.AttemptDir, "write_progress"), stall(layout.AttemptDir, "add_event")
        stall(metrics.Metrics, "_write")
    if step == 0 and run.rank == 1:  # The command reads rank 0's log, and would refuse a pipe there.
        os.mkfifo(run.dir / "pipe")  # Opening it blocks, as a stalled mount does.
        os.rename(run.dir / "pipe", log := os.environ["RESUMER_ATTEMPT"] + "/rank-00001.log")
    run.log(value=step)
    print("x" * 2000)
    if step == 299 and run.rank == 1:
        os.rename(log, run.dir / "pipe")
        threading.Thread(target=(run.dir / "pipe").read_bytes, daemon=True).start()
    if step == 299:
        over.set()
assert run.rank or [json.loads(line)["value"] for line in open(run.dir / "metrics.jsonl")] == list(range(300))
"""


@pytest.mark.long
def test_no_step_waits_for_records_or_logs(project):
    (project.folder / "stalled.py").write_text(STALLED)
    project.job(script="stalled.py", procs_per_node=2, hang_timeout="20s", retries=0)
    project.submit()
    assert project.reasons() == ["completed"]


SAYS_HOW = """{}
import torch, numpy
open(f"how-{{os.environ['RANK']}}", "w").write(f"{{FORKED}} {{torch.initial_seed()}} {{numpy.random.rand()}}")
"""


@pytest.mark.parametrize(
    ("first", "keys", "forked"),
    [("", {}, True), ("", {"restart": "cold"}, False), ("os.environ['MKL_NUM_THREADS'] = '1'", {}, False)],
)
@pytest.mark.long
def test_ranks_are_forked_only_where_the_script_cannot_notice(project, first, keys, forked):
    text = SAYS_HOW.format(f"import os, sys\n{first}").replace(
        "FORKED", "'resumer.supervisor.agent' in sys.orig_argv"
    )
    (project.folder / "how.py").write_text(text)
    project.job(script="how.py", procs_per_node=2, **keys).submit()
    ways, seeds, numbers = zip(
        *(path.read_text().split() for path in project.folder.glob("how-*")), strict=True
    )
    assert ways == (str(forked),) * 2 and len(set(seeds)) == len(set(numbers)) == 2


TRACKED = """\
import lightning
import mlflow
import os, signal, sys, torch, resumer
from lightning.fabric.utilities import rank_zero_only

run = resumer.start(0)
assert "resumer.supervisor.agent" in sys.orig_argv and rank_zero_only.rank == run.rank
if run.rank == 0:
    mlflow.start_run()
    mlflow.log_params({"rate": 0.1, "out": f"folder-{run.resumed}"})
    mlflow.log_param("began", run.step)
for step in run.steps(4):
    if run.rank == 0:
        mlflow.log_metric("number", step, step=step)
    if step == 1 and not run.resumed:
        signal.raise_signal(signal.SIGUSR1)
"""


@pytest.mark.long
def test_ranks_are_forked_after_lightning_and_all_attempts_are_one_mlflow_run(project):
    (project.folder / "tracked.py").write_text(TRACKED)
    env = {"MLFLOW_TRACKING_URI": f"file:{project.folder}/mlruns", "MLFLOW_ALLOW_FILE_STORE": "true"}
    project.job(
        script="tracked.py", procs_per_node=2, retries=0, env={**env, "MLFLOW_DISABLE_TELEMETRY": "true"}
    ).submit()
    assert project.reasons() == ["preempted", "completed"]
    (values,) = project.folder.glob("mlruns/*/*/metrics/number")
    assert [line.split()[2] for line in values.read_text().splitlines()] == ["0", "1", "2", "3"]
    tracked = values.parent.parent
    parameters = {path.name: path.read_text() for path in tracked.glob("params/*")}
    assert parameters == {"rate": "0.1", "out": "folder-False", "began": "0"}
    tags = {path.name: path.read_text() for path in tracked.glob("tags/attempt-*")}
    assert tags == {"attempt-2.out": "folder-True", "attempt-2.began": "2"}


FORKED = """\
import signal, resumer, wandb
run = resumer.start(0)
tracker = wandb.init({})
open("calls", "a").write(f"{{tracker.id}} {{bool(tracker.settings.fork_from)}} {{tracker.settings.resume}}\\n")
tracker.config.update({{"out": "as the server has it"}})
if run.resumed:
    tracker.config.update({{"out": "another folder"}})
try:
    for step in run.steps(3):
        if step == 1 and not run.resumed:
            signal.raise_signal(signal.SIGUSR1)
finally:
    tracker.finish()
"""


@pytest.mark.parametrize("how", ["fork_from='a?_step=1'", "settings=wandb.Settings(fork_from='a?_step=1')"])
@pytest.mark.long
def test_wandb_forks_once_and_later_attempts_resume_the_fork(project, how):
    (project.folder / "forked.py").write_text(FORKED.format(how))
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    project.job(script="forked.py", procs_per_node=1, retries=0, ignore=["./calls"], env=env).submit()
    first, second = map(str.split, (project.folder / "calls").read_text().splitlines())
    assert (first[1:], second) == (["True", "None"], [first[0], "False", "allow"])
