"""Keep the user's jobs that depend on this one right, where Slurm's idea of its end is not the run's."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from resumer.log import log
from resumer.schedulers.slurm import commands


def rewritten(dependency: str, job_id: str, new_id: str, kinds: Mapping[str, str]) -> str | None:
    """`dependency` is as squeue shows it. None if it does not name the job, or needs no change."""
    plain = re.sub(r"\(\w+\)|_\*", "", dependency)
    term = rf"\b(after\w*):{re.escape(job_id)}(?![\d_])"
    changed = re.sub(term, lambda match: f"{kinds.get(match[1], match[1])}:{new_id}", plain)
    return changed if changed != plain else None


def update(job_id: str, new_id: str, kinds: Mapping[str, str]) -> None:
    """`kinds` says which kind of dependency replaces which. Never raises."""
    command = ["squeue", "--noheader", "--all", "--states=PENDING", f"--user={os.getuid()}", "--format=%F %E"]
    try:
        for line in dict.fromkeys(commands.run(command).splitlines()):
            dependant, _, dependency = line.strip().partition(" ")
            if changed := rewritten(dependency, job_id, new_id, kinds):
                commands.run(["scontrol", "update", f"JobId={dependant}", f"Dependency={changed}"])
                log.info(f"job {dependant} now waits for {changed}")
    except commands.SlurmError as error:
        log.warning(f"jobs that depend on job {job_id} could not be updated: {error}")
