"""What a job's ranks are given: files, variables and arguments. And what they give away."""

import json
import os
import subprocess

import pytest

from tests.support.project import contents

LOOK = """
import json, os, pathlib, resource, runpy, sys, psutil, torch, resumer
run = resumer.start(0)
sockets = psutil.Process().net_connections() + psutil.Process().parent().net_connections()
listeners = [each.laddr.ip for each in sockets if each.status == "LISTEN"]
seen = {
    "files": [open("config.yaml").read(), pathlib.Path("gone.json").resolve().read_text()],
    "module": runpy.run_path("more.py")["a"],
    "exists": os.path.exists("gone.json"),
    "count": int(open("count.json").read()),
    "env": [os.environ[name] for name in ("PATHS", "PRICE", "LATER")],
    "args": sys.argv[1:],
    "listeners": sorted(set(listeners)),
    "open files": len(set(resource.getrlimit(resource.RLIMIT_NOFILE))),
}
pathlib.Path("count.json").write_text(str(seen["count"] + 1))
json.dump(seen, open(run.dir / "seen", "w"))
for step in run.steps(2):
    if not run.resumed:
        os.kill(os.getpid(), 10)
"""


@pytest.mark.cold
@pytest.mark.parametrize("restart", ["warm", "cold"])
@pytest.mark.long(from_case=1)
def test_ranks_read_the_snapshot_get_expanded_variables_and_listen_on_loopback(project, restart):
    folder = project.folder
    files = {
        "look.py": LOOK,
        "config.yaml": "as submitted",
        "gone.json": "1",
        "more.py": "a = 1",
        "count.json": "0",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    edits = "echo edited >config.yaml; rm -f gone.json; echo a = 2 >more.py"
    env = {"PATHS": "/opt/lib:$PATHS", "PRICE": "$$5", "LATER": "${FROM_SETUP}/<name>"}
    args = ["<env.LATER>", "${hydra.run}", "hf_token=hf_s3cr3t"]
    project.env = {"PATHS": "/usr/lib"}
    setup = ["ulimit -Sn 999", "export FROM_SETUP=x", edits]
    project.job(script="look.py", procs_per_node=1, env=env, args=args, setup=setup, restart=restart).submit()
    assert json.loads((project.run.path / "seen").read_text()) == {
        "files": ["as submitted", "1"],
        "module": 1,
        "exists": True,
        "count": 1,  # What the run itself has written is not read from the snapshot.
        "env": ["/opt/lib:/usr/lib", "$5", "x/job"],
        "args": ["x/job", "${hydra.run}", "hf_token=hf_s3cr3t"],
        "listeners": ["127.0.0.1"],
        "open files": 1,
    }
    recorded = [path for path in project.run.path.rglob("*") if path.is_file() and not path.is_symlink()]
    assert [path.name for path in recorded if b"s3cr3t" in path.read_bytes()] == ["seen"]
    assert project.status()["changes"] == []
    assert "leaked" not in project.resumer("logs", "job.yaml").stdout  # Triton says so of frozen objects.
    said = project.submit("--set", "env.PRICE=$NOWHERE", status=1)
    assert "config.yaml, gone.json, more.py changed since" in said.stdout
    assert "env.PRICE uses $NOWHERE, which is not set" in said.stderr


SMALL_DISK = """
mount -t tmpfs -o size=64k none small
mount -t tmpfs -o size=4k none /dev/shm
head -c 4096 /dev/zero >/dev/shm/full
"$0" -m resumer submit job.yaml --local
exec "$0" -c 'from resumer.cli.main import main
for name in ("a.pt", "a.safetensors", "a"): main(["export", "job", "--to", f"small/{name}"])'
"""


@pytest.mark.skipif(os.getuid() != 0, reason="mounting needs root")
@pytest.mark.long
def test_full_file_systems_get_plain_messages(project):
    project.job({"width": 200, "epochs": 1}, procs_per_node=1)
    (project.folder / "small").mkdir()
    said = project.call("unshare", "--mount", "bash", "-ec", SMALL_DISK, project.python)
    assert "/dev/shm is full" in said.stdout and "completed" in said.stdout
    assert said.stderr.count("the disk is full") == 3 and "Traceback" not in said.stderr


def test_a_trial_changes_no_file_in_a_cache_and_no_mode(project, tmp_path):
    (cache := tmp_path / "cache/mine").mkdir(parents=True)
    (cache / "weights").write_text("weeks of work")
    (project.folder / "run").mkdir()
    before = contents(cache)
    script = (
        "import pathlib, subprocess; from resumer.files import trial; trial.install(pathlib.Path('run'), 'run')\n"
        f"open('{cache}/weights', 'w').write('lost'); subprocess.run(['chmod', '0', '{cache}/weights'], check=True)"
    )
    env = {**os.environ, "XDG_CACHE_HOME": str(cache.parent)}
    subprocess.run([project.python, "-c", script], cwd=project.folder, env=env, check=True)
    assert contents(cache) == before
