"""One real run under `resumer submit`, as the campaign sees it."""

import contextlib
import itertools
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

from resumer.checkpoint import check
from resumer.rundir import states
from resumer.rundir.layout import RunDir

LAB = str(Path(__file__).parent.parent / "slurm-lab")
PATIENCE_SECONDS = 400
HANG_TIMEOUT = "6s"


class Victim:
    def __init__(self, folder, name, epochs, *, lab, spread=False, memory=False, more=""):
        self.lab, self.run, self.brake = lab, RunDir(folder / "runs" / name), folder / f"{name}.brake"
        self.job = folder / f"{name}.yaml"
        shutil.copy(Path(__file__).with_name("job.py"), folder)
        saving = "every: 7 steps, memory: 1 steps" if memory else "every: 3 steps"
        self.job.write_text(
            f"script: job.py\n{'nodes' if lab or spread else 'procs_per_node'}: 3\nretries: 100\n"
            f"hang_timeout: {HANG_TIMEOUT}\ncheckpoint: {{{saving}, keep: 4}}\n"
            f"env: {{OMP_NUM_THREADS: 1, EPOCHS: {epochs}, BRAKE: {self.brake}}}\n{more}"
        )

    def command(self, *words):
        return [LAB, "run", *words] if self.lab else list(words)

    def start(self, held=False):
        if held:
            self.brake.touch()
        submit = [
            sys.executable,
            "-m",
            "resumer",
            "submit",
            str(self.job),
            "--wait" if self.lab else "--local",
        ]
        env = {**os.environ, "XDG_STATE_HOME": str(self.job.parent)}
        with self.job.with_suffix(".log").open("w") as log:
            self.submit = subprocess.Popen(self.command(*submit), stdout=log, stderr=log, env=env)

    def active(self):
        return self.submit.poll() is None and not (
            self.run.submission() and states.settled(self.run.submission(), self.run.last_record())
        )

    def wait_for(self, condition, what):
        deadline = time.monotonic() + PATIENCE_SECONDS
        look_at_nodes = time.monotonic() + 30
        while (began := time.monotonic()) and not condition():
            if time.monotonic() > deadline:
                sys.exit(f"FAILED: {self.run.path} hung while the campaign waited for {what}.")
            if self.lab and began > look_at_nodes:
                look_at_nodes = began + 30
                act_as_operator()
            time.sleep(0.05 + 3 * (time.monotonic() - began))

    def attempt(self):
        return self.run.last_attempt_number()

    def step(self):
        progress = self.run.attempt(self.attempt()).progress()
        return progress.step if progress else 0

    def training(self):
        record, progress = self.run.last_record(), self.run.attempt(self.attempt()).progress()
        return bool(record and not record.ended and progress and progress.loop_entered)

    def processes(self, role=None):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                words = process.cmdline()
                text = " ".join([*words, process.environ().get("RESUMER_ATTEMPT", ""), ""])
                ours = f"{self.run.path}/" in text or f"{self.run.path} " in text
                if (
                    ours
                    and process.status() != psutil.STATUS_ZOMBIE
                    and role in (None, _role(process, words))
                ):
                    found.append(process)
        return found

    def records(self):
        return [
            record for number in self.run.attempt_numbers() if (record := self.run.attempt(number).record())
        ]

    def tiers(self):
        return [
            seen.tier
            for number in self.run.attempt_numbers()
            if (seen := self.run.attempt(number).progress())
        ]

    def finish(self):
        """The bytes of the final checkpoint and of the metrics."""
        self.brake.unlink(missing_ok=True)
        self.wait_for(lambda: self.submit.poll() is not None, "its end")
        if self.submit.returncode:
            sys.exit(f"FAILED: {self.run.path} did not complete. See {self.job.with_suffix('.log')}.")
        self.wait_for(lambda: not self.processes(), "its last process to go")
        final = check.candidates(self.run.checkpoints)[0].path
        if any(after.started < (before.ended or 0) for before, after in itertools.pairwise(self.records())):
            sys.exit(f"FAILED: two attempts of {self.run.path} ran at once.")
        return [path.read_bytes() for path in [*sorted(final.glob("rank-*")), self.run.metrics]]

    def stop(self):
        if self.submit.poll() is None:
            subprocess.run(
                self.command(sys.executable, "-m", "resumer", "cancel", str(self.run.path)), timeout=120
            )


def act_as_operator():
    """After a crash Slurm may launch a job twice. It then drains the node, and holds the job."""

    def ask(*words):
        return subprocess.run([LAB, "root", *words], capture_output=True, text=True).stdout.strip()

    if nodes := ask("sinfo", "--noheader", "--partition=low", "--states=drain", "--format=%N"):
        print(f"Slurm has drained {nodes}.", flush=True)
        ask("scontrol", "update", f"NodeName={nodes}", "State=RESUME")
    for line in ask("squeue", "--noheader", "--format=%i %r").splitlines():
        if "launch fail" in line.replace("_", " "):
            print(f"Slurm has held job {line}.", flush=True)
            ask("scontrol", "release", line.split()[0])


def files_in_memory(process):
    """The files of the memory tier that it has open."""
    with contextlib.suppress(OSError):
        links = Path(f"/proc/{process.pid}/fd").iterdir()
        return [link for link in links if os.readlink(link).startswith("/dev/shm/#")]
    return []


def _role(process, words):
    if "resumer.supervisor.agent" in words:  # They are forked from one another, and so have one command.
        depth = sum(1 for _ in itertools.takewhile(lambda each: each.cmdline() == words, process.parents()))
        return ("fork server", "agent", "rank", "worker")[min(depth, 3)]
    if "resumer.supervisor.node" in words:
        return "supervisor" if words[1] == "-m" else "srun"
    return "lead"
