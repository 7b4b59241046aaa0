"""Run the user's notification command. Whatever it does, the run goes on."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import tempfile

from resumer.job import placeholders
from resumer.job.spec import Job
from resumer.log import log
from resumer.rundir.enums import FINAL_STATES, Action, Reason, RunState
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Attempt

_EVENTS = {Action.COMPLETE: "completed", Action.FAIL: "failed", Action.REQUEUE: "preempted"}

WAIT_SECONDS = {"final": 20.0, "requeue": 3.0}
"""A requeue ends the job, and the command with it, so it is put off for that long at most."""


def notify(job: Job, run: RunDir, record: Attempt) -> None:
    event = _EVENTS.get(record.action) if record.action else None
    if record.reason == Reason.DIVERGED and record.action != Action.FAIL:
        event = "diverged"
    if (
        not job.notify
        or not event
        or (event == "preempted" and record.reason in (Reason.CRASHED, Reason.HUNG, Reason.LOOKED))
    ):
        return
    message = {
        "event": event,
        "name": job.name,
        "run_dir": str(run.path),
        "state": FINAL_STATES.get(record.action or Action.REQUEUE, RunState.PENDING),
        "attempt": record.number,
        "reason": record.reason,
        "step": record.end_step,
        "job_id": record.job_id,
        "error": record.error,
        "time": record.ended,
    }
    seconds = WAIT_SECONDS["final" if record.action in FINAL_STATES else "requeue"]
    try:
        with tempfile.TemporaryFile() as given:  # A pipe would block if the command does not read.
            given.write(json.dumps(message).encode() + b"\n")
            given.seek(0)
            env = _environment(job)
            command = subprocess.Popen(
                job.notify, stdin=given, cwd=job.workdir, env=env, start_new_session=True
            )
        if status := command.wait(seconds):
            log.warning(f"the notify command ended with status {status}")
    except subprocess.TimeoutExpired:
        with contextlib.suppress(OSError):
            os.killpg(command.pid, signal.SIGKILL)
        command.wait()
        log.warning(f"the notify command was ended after {seconds:.0f} s")
    except OSError as error:
        log.warning(f"the notify command could not be started: {error}")


def _environment(job: Job) -> dict[str, str]:
    env = dict(os.environ)
    for name, value in job.env.items():
        if name not in env:
            with contextlib.suppress(placeholders.UnsetVariable):
                env[name] = placeholders.expand_variables(value, env)
    return env
