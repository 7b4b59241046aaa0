"""The user's script as the lead runs it in one attempt: start it, end it, and judge how it has ended."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from resumer.attempts.decide import Ending, EndingKind
from resumer.attempts.log import AttemptLog
from resumer.errors import InputError, Refused, ResumerError
from resumer.files import shelter
from resumer.files.shell_logs import ShellLogs
from resumer.ipc import network, processes
from resumer.ipc.status_page import ENV_ATTACH
from resumer.job import placeholders, secrets
from resumer.job.spec import Job
from resumer.log import log
from resumer.rundir import files, loops
from resumer.rundir.layout import AttemptDir
from resumer.rundir.records import Launch
from resumer.schedulers.slurm import own_script
from resumer.supervisor import environment
from resumer.supervisor.attach import candidate, removal_guard
from resumer.supervisor.attach.hook import LAUNCHERS
from resumer.supervisor.attach.meeting import ENV_NODES, SECOND_PROGRAM, marker_of
from resumer.supervisor.monitor import Monitor

ATTACH_SECONDS = 180.0
"""By then a look should have seen a process import torch."""
STEP_SECONDS = 1800.0
"""By then one should have stepped."""
POLL_SECONDS = 2.0
END_SECONDS = 30.0

_NOT_ATTACHED = (
    "no process of the script has trained under resumer, so nothing is saved. Its Python needs this release of "
    f"resumer, the job's variables and the node's /dev/shm, also inside a container. {LAUNCHERS}"
)
_RUNS_AGAIN = (
    "The lines ahead of the training have worked once, and run again in every attempt. They have to allow for that, "
    "as `mkdir -p` and `ln -sf` do."
)
_FROM_ZERO = "It is not started again, since that training would begin from zero."


class Script:
    def __init__(self, job: Job, attempts: AttemptLog, folder: AttemptDir, launch: Launch) -> None:
        self._job = job
        self._attempts = attempts
        self._folder = folder
        self.is_look = not (launch.loops and launch.loops.program)
        self._process: subprocess.Popen[bytes] | None = None
        self._files = contextlib.ExitStack()
        self._logs = ShellLogs(attempts.run, job.workdir, job.ignore)
        self._has_noted_logs = False
        self._began = self._polled = time.monotonic()
        self.status: int | None = None
        """Its exit status, if it has ended by itself."""

    def attend(self, monitor: Monitor) -> None:
        """Call it several times a second."""
        if self._process is None:
            if monitor.is_going and not monitor.stopping:
                self._start(monitor.names)
            return
        if monitor.pulse.looping and not self._has_noted_logs:
            self._has_noted_logs = True
            self._warn_on_failure(self._logs.note, self._processes())
        self.status = self._process.poll()
        if self.status is not None and not monitor.stopping:  # A stop's signal may have ended the shell.
            monitor.kill()
        if time.monotonic() - self._polled > POLL_SECONDS:
            self._polled = time.monotonic()
            self._look_for_unsaved_training()

    def is_done(self, monitor: Monitor) -> bool:
        """Return False while the lines after a complete training run. Call it once the ranks are gone."""
        if self._process is None or self.status is not None or monitor.is_cancelled or monitor.job_is_ending:
            return True
        has_trained = any(report.armed for report in monitor.reports)
        return not has_trained or monitor.ending().kind != EndingKind.FINISHED

    def judge(self, ending: Ending, monitor: Monitor) -> Ending:
        """Return how the attempt has ended, given how its ranks have."""
        self._look_for_unsaved_training()
        has_trained = any(report.armed for report in monitor.reports)
        if has_trained:
            self._attempts.note(processes=len(monitor.reports))
        if ending.kind == EndingKind.LOOKED:
            self._attempts.note(warning=None, unprotected=None)
            self._tell("resumer has found the training loops, and starts the script again")
        elif ending.kind == EndingKind.CRASHED and self.status is not None and not monitor.pulse.failed:
            return replace(
                ending, error=f"the script ended with status {self.status} while its ranks still ran."
            )
        if ending.kind != EndingKind.FINISHED:
            return ending
        if monitor.reports and not has_trained:
            return ending
        is_interrupted = self.status is None or (self.status and monitor.stopping)
        if is_interrupted or self.status in (-signal.SIGTERM, -signal.SIGKILL):
            return Ending(EndingKind.STOPPED)
        if not monitor.reports:
            return self._ending_without_ranks()
        if self.status:
            self._warn(f"the training is complete, but the script then ended with status {self.status}.")
        return ending

    def _ending_without_ranks(self) -> Ending:
        candidates = candidate.read_all(self._folder)
        errors = [f"{one.program.name} failed with {one.error}" for one in candidates if one.error]
        if self.status or errors:
            if self.is_look:
                self._attempts.note(unprotected="It is not started again, since no training had begun.")
            own_log = f"\n{files.tail(self._folder.command_log, 2000)}".rstrip()
            ended = f"the script ended with status {self.status} before it trained.{own_log}"
            advice = [] if self.is_look else [_RUNS_AGAIN]
            return Ending(EndingKind.CRASHED, "\n".join([*errors, ended, *advice]))
        if self.is_look:
            self._warn(_NOT_ATTACHED)
        return Ending(EndingKind.FINISHED)

    def name_other_uses(self) -> None:
        """After the look: record with which arguments the program's file has run without training."""
        found = loops.read(self._attempts.run.path)
        if self.is_look and found and found.program:
            ended = [one.program for one in candidate.read_all(self._folder) if one.has_ended]
            others = [program.words for program in ended if program.name == found.program.name]
            loops.write(
                self._attempts.run.path, replace(found, program=replace(found.program, others=others))
            )

    def _look_for_unsaved_training(self) -> None:
        if SECOND_PROGRAM in os.listdir(self._folder.path):
            name = files.tail(self._folder.path / SECOND_PROGRAM)
            warning = (
                f"{name} trains after the run's own program, and nothing of it is saved. Give it its own job."
            )
        elif self.is_look and self._has_waited_in_vain():
            warning = _NOT_ATTACHED
        else:
            return
        self._warn(warning)
        if not self._attempts.record.unprotected and not own_script.asks_for_requeue(self._job):
            self._attempts.note(unprotected=f"{warning}\n{_FROM_ZERO} With --requeue it would be.")

    def _has_waited_in_vain(self) -> bool:
        waited = time.monotonic() - self._began
        if waited < ATTACH_SECONDS:
            return False
        return waited > STEP_SECONDS or all(one.has_ended for one in candidate.read_all(self._folder))

    def _warn(self, text: str) -> None:
        if self._attempts.record.warning != text:
            self._attempts.note(warning=text)
            self._tell(f"warning: {text}")

    def _tell(self, text: str) -> None:
        log.info(text)
        own_script.tell(self._job, text)

    def _start(self, nodes: list[str]) -> None:
        job = self._job
        try:
            env = os.environ | environment.expand(*environment.of_job(job, self._attempts.run))
            args = [placeholders.fill_argument(word, job.run_dir, job.name, env) for word in job.args]
        except InputError as error:
            raise Refused(str(error)) from None
        env[ENV_ATTACH] = marker_of(self._folder)
        env[ENV_NODES] = ",".join(nodes)
        text = str(job.command)
        if self._attempts.record.job_id:
            env |= self._guarded_srun(env)
        else:
            env.setdefault(network.GLOO, "lo")
            text = "\n".join([*job.setup, text])
        text, *args = secrets.reveal([text, *args], env)
        # It may hold secrets, so it does not go into the run directory.
        path = Path(self._files.enter_context(tempfile.TemporaryDirectory(prefix="resumer-")), "slurm_script")
        path.write_bytes(os.fsencode(text))
        if job.sbatch:
            interpreter = text.partition("\n")[0].removeprefix("#!").split(None, 1)
            stdout, stderr = own_script.OUTPUT
        else:
            interpreter = ["bash", "-e"]
            stdout = stderr = self._files.enter_context(self._folder.command_log.open("ab")).fileno()
        if self._folder.number > 1:
            self._guard_files(env)
        self._began = time.monotonic()
        self._process = subprocess.Popen(
            [*map(str.strip, interpreter), str(path), *args], env=env, stdout=stdout, stderr=stderr
        )

    def _guard_files(self, env: dict[str, str]) -> None:
        """Keep the script's first lines, which have run before, from losing the run's outputs or older files."""
        for command in removal_guard.COMMANDS:
            env["PATH"] = self._put_on_path(command, removal_guard.wrapper(command, self._folder), env)
        if self._attempts.record.uses_resumer:
            run = self._attempts.run
            workdir = str(self._job.workdir)
            # An earlier lead may have been killed ahead of its release.
            shelter.release(run, self._folder, workdir, self._tell)
            # Rank 0 releases them at its loop, but it may not get there.
            self._files.callback(
                self._warn_on_failure, shelter.release, run, self._folder, workdir, self._tell
            )
            shelter.protect(run, self._folder, workdir, self._job.ignore)
            self._warn_on_failure(self._logs.copy)
            self._files.callback(self._warn_on_failure, self._logs.join)

    def _warn_on_failure(self, function: Callable[..., None], *args: object) -> None:
        try:
            function(*args)
        except (ResumerError, OSError) as error:
            self._warn(f"the script's outputs are not in order: {error}")

    def _put_on_path(self, name: str, text: str, env: Mapping[str, str]) -> str:
        """Write a program into the attempt's folder, and return a PATH on which it comes first."""
        program = self._folder.path / "bin" / name
        program.parent.mkdir(exist_ok=True)
        program.write_bytes(os.fsencode(text))
        program.chmod(0o755)
        first = f"{program.parent}:"
        return first + env.get("PATH", os.defpath).removeprefix(first)

    def _guarded_srun(self, env: Mapping[str, str]) -> dict[str, str]:
        """Put `srun_guard.py` in front of srun. The function serves a script that changes PATH."""
        command = [
            sys.executable,
            "-m",
            "resumer.schedulers.slurm.srun_guard",
            shutil.which("srun") or "srun",
        ]
        return {
            "PATH": self._put_on_path("srun", f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n', env),
            "BASH_FUNC_srun%%": f'() {{ {shlex.join(command)} "$@"; }}',
        }

    def end(self) -> None:
        """Kill what is left of it, so that no further line runs. Each srun ends its own tasks."""
        with self._files:
            if self._process is None:
                return
            frozen: set[int] = set()
            while new := set(self._processes()) - frozen:
                frozen |= new
                for pid in new:
                    processes.send(pid, signal.SIGSTOP)
            for pid in frozen:
                is_srun = processes.name_of(pid) == "srun"
                for number in (signal.SIGTERM, signal.SIGCONT) if is_srun else (signal.SIGKILL,):
                    processes.send(pid, number)
            processes.wait_until(lambda: not any(map(processes.birth, frozen)), END_SECONDS, pause=0.02)
            for pid in self._processes():
                processes.send(pid, signal.SIGKILL)
            self._process.kill()
            self._process.wait()

    def _processes(self) -> list[int]:
        return processes.with_variable(ENV_ATTACH, marker_of(self._folder))
