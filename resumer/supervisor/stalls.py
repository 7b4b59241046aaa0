"""Recognize an attempt that ended while it was still starting, and say which setting left too little time."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from resumer.errors import Damaged
from resumer.ipc.messages import RankReport
from resumer.job.spec import Job
from resumer.job.values import show_duration
from resumer.rundir import files
from resumer.rundir.records import Launch

START_UP_SECONDS = 300.0

_STARTS_A_RUN = re.compile(r"\bresumer\.(start|lightning|transformers)\b")


def still_starting(launch: Launch, reports: Sequence[RankReport], seconds: float) -> bool:
    """For an attempt that never reached `resumer.start`. False if the script may keep its own checkpoints."""
    if seconds < START_UP_SECONDS and not any(report.outcome for report in reports):
        return True  # No rank got far enough to handle the stop.
    kind, name, *_ = launch.target
    try:
        return kind == "script" and bool(_STARTS_A_RUN.search(files.tail(Path(name), 1024**2)))
    except (OSError, Damaged):
        return False


def time_advice(job: Job, on_slurm: bool) -> str:
    limit = f"time is {show_duration(job.time)}" if job.time else "the partition limits the time"
    early = " (Slurm may warn a minute sooner)" if on_slurm else ""
    return (
        f"An attempt reached its time limit before it could save a step: {limit}, and preemption.warning takes "
        f"{show_duration(job.preemption.warning)} of that{early}. Raise time, or lower preemption.warning."
    )
