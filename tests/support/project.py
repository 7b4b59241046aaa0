"""A user's project folder, driven through the real command."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import yaml

from resumer.rundir.findings import NO_PROOF
from resumer.rundir.layout import RunDir
from tests.support import toy
from tests.support.ranks import SCRIPTS

ROOT = Path(__file__).parent.parent.parent
LAB = [str(ROOT / "scripts/slurm-lab"), "run"]


def wait_for(condition, what, timeout=400):
    deadline = time.monotonic() + timeout
    while (began := time.monotonic()) and not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what() if callable(what) else what}"
        time.sleep(min(0.05 + 4 * (time.monotonic() - began), 2))  # Leave the cores to what is awaited.
    return value


def copy_examples(folder, job=None):
    """With `job`, that one becomes job.yaml."""
    shutil.copytree(ROOT / "jobs", folder, ignore=shutil.ignore_patterns("runs"), dirs_exist_ok=True)
    if job:
        (folder / job).rename(folder / "job.yaml")


def contents(folder):
    return {
        str(path.relative_to(folder)): (path.lstat().st_mode, path.is_file() and path.read_bytes())
        for path in Path(folder).rglob("*")
    }


class Project:
    def __init__(self, folder, on_lab=False):
        self.folder, self.on_lab = Path(folder), on_lab
        self.folder.mkdir(parents=True, exist_ok=True)
        self.run = RunDir(self.folder / "runs/job")
        self.env, self.case, self.started = {}, {}, []
        self.python = sys.executable
        self.prefix = list(LAB) if on_lab else []

    def job(self, case=None, **keys):
        """The toy job on three ranks, unless `keys` say otherwise."""
        for name in ("toy.py", "faults.py"):
            shutil.copy(SCRIPTS / name, self.folder)
        self.case = case or {}
        env = {"CASE": json.dumps(self.case), "OMP_NUM_THREADS": "1", **keys.pop("env", {})}
        shape = {"nodes": 3} if self.on_lab else {"procs_per_node": 3}
        document = {"script": "toy.py", "env": env, **({} if "nodes" in keys else shape), **keys}
        (self.folder / "job.yaml").write_text(
            yaml.safe_dump({k: v for k, v in document.items() if v is not None})
        )
        return self

    def as_older_run(self):
        """Make the run's directory as a release did that started its ranks in the older way."""
        self.run.create("job")
        record = self.run.path / "run.json"
        identity = json.loads(record.read_text())
        del identity["older_launch"]
        record.write_text(json.dumps(identity))
        return self

    def popen(self, *command, **how):
        env = {**os.environ, **self.env}
        how = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL, **how}
        process = subprocess.Popen(
            [*self.prefix, *map(str, command)], cwd=self.folder, env=env, text=True, **how
        )
        self.started.append(process)
        return process

    def call(self, *command, status=0, timeout=800):
        process = self.popen(*command)
        out, err = process.communicate(timeout=timeout)
        assert status is None or process.returncode == status, (
            f"{command}: {process.returncode}\n{out}\n{err}"
        )
        return subprocess.CompletedProcess(command, process.returncode, out, err)

    def resumer(self, *args, **how):
        done = self.call(self.python, "-m", "resumer", *args, **how)
        assert "resumer/cli/" not in done.stderr, done.stderr
        return done

    def submit(self, *args, **how):
        return self.resumer("submit", "job.yaml", *([] if self.on_lab else ["--local"]), *args, **how)

    def start(self, *args):
        """A local submit, left running."""
        with (self.folder / ".submit.log").open("a") as log:
            command = [sys.executable, "-m", "resumer", "submit", "job.yaml", "--local", *args]
            return self.popen(*command, stdout=log, stderr=log, start_new_session=True)

    def status(self, run="job.yaml"):
        return json.loads(self.resumer("status", run, "--json").stdout)

    def reasons(self):
        return [attempt["reason"] for attempt in self.status()["attempts"]]

    def story(self):
        logs = [self.run.lead_log, *sorted(self.run.path.glob("attempts/*/*.log"))[-4:]]
        return "\n".join(f"== {path}\n{path.read_text()[-2500:]}" for path in logs if path.exists())

    def wait_for(self, condition, what):
        return wait_for(condition, lambda: f"{what}\n{self.story()}")

    def holding(self, step, count=3):
        """Wait until all ranks hold in the turn of this step. Returns their process ids."""
        marks = [self.run.path / f"holding-{step}-{rank}" for rank in range(count)]
        self.wait_for(lambda: all(mark.exists() for mark in marks), f"the ranks to hold at step {step}")
        return [int(mark.read_text()) for mark in marks]

    def release(self, step):
        (self.run.path / f"release-{step}").touch()

    def processes(self, word=""):
        """Those that belong to this project's runs, by their command line or environment."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                line = " ".join(process.cmdline())
                ours = f"{self.folder}/runs/" in line + process.environ().get("RESUMER_ATTEMPT", "")
                ours |= "warm_torch" in line and process.cwd() == str(self.folder)
                if ours and word in line and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def supervisors(self):
        """Of a local run, by node."""
        return sorted(
            self.processes("resumer.supervisor.node"), key=lambda each: each.environ()["RESUMER_NODE"]
        )

    def assert_nothing_left(self):
        wait_for(
            lambda: not self.processes(), lambda: [each.cmdline() for each in self.processes()], timeout=30
        )

    def assert_identical(self, count=3):
        status = self.status()
        # A crash that comes before the first step after a checkpoint leaves nothing to compare with.
        stops = {"preempted", "paused", "time_limit"} & {each["reason"] for each in status["attempts"]}
        # So does a stop after a step that was held for most of the grace time.
        logs = self.run.path.glob("attempts/*/rank-00000.log")
        may_lack_proof = not stops or any("too little time left" in log.read_text() for log in logs)
        exact = None if status["unrestored"] == [NO_PROOF] and may_lack_proof else True
        assert (status["state"], status["exact"]) == ("completed", exact), f"{status}\n{self.story()}"
        assert toy.outcome(self.run.path) == toy.reference(self.case, count)

    def close(self):
        for process in self.started:
            process.kill()
            process.wait()
        if self.on_lab:
            listing = self.call("squeue", "--noheader", "--format=%i %Z", status=None).stdout.splitlines()
            ours = [line.split()[0] for line in listing if str(self.folder) in line]
            if ours:
                self.call("scancel", *(job.partition("_")[0] for job in ours), status=None)
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
