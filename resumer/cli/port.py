"""`resumer port`: the loops that a run has found, or else those that a trial finds now."""

from __future__ import annotations

import collections
import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from resumer.control import trial
from resumer.errors import ResumerError
from resumer.exactness.trace import TracePlan
from resumer.job.load import JobFile, load, require_code
from resumer.porting import edit, named, source
from resumer.porting.port import ENV_ONLY_LOOK
from resumer.reports.text import aside
from resumer.rundir import code_snapshot, loops
from resumer.rundir.loops import Loop, Loops, Role


def port_command(arguments: Namespace) -> None:
    """Print the loops that `port` holds, and the edit that it makes as their files are imported."""
    file = load(Path(arguments.job), arguments.set)
    found = _find_loops(file, local=arguments.local)
    aside(_describe(found))
    sys.stdout.write(_diff(found))


def _find_loops(file: JobFile, *, local: bool) -> Loops:
    job = file.members[0]
    require_code(file)
    names = [name for name in job.port if name not in ("true", "false")]
    if names:
        root = code_snapshot.root_of(job)
        return named.find(names, source.Project(job.workdir, root, root))
    recorded = loops.read(job.run_dir)
    if recorded and recorded.nests and not recorded.named:
        aside(f"These are the loops of the run in {job.run_dir}.")
        return recorded
    aside(f"Running the script up to its second step. {trial.check_safety(job, local=local)}")
    with trial.scratch(job.run_dir, "port") as folder:
        look = trial.job_for(job, folder, TracePlan(steps=2, epoch_batches=2))
        look = replace(look, name=f"port-{job.name}", port=("true",), env=look.env | {ENV_ONLY_LOOK: "1"})
        status = trial.to_the_end(file, look, local=local)
        found = loops.read(folder)
        if not found or not (found.nests or found.trainer):
            why = status.error or "the script starts its run by itself, and needs no `port`."
            raise ResumerError(f"no loops were found: {why}\nThe logs are kept: resumer logs {folder}")
    return found


def _describe(found: Loops) -> str:
    if found.trainer:
        return f"The script trains with {found.trainer}, which needs no edit."
    lines = []
    for nest in found.nests:
        for depth, loop in enumerate(nest):
            indent = "" if found.named else "  " * depth
            lines.append(
                f"{indent}{loop}  {loop.head}" + "  # one iteration is a step" * (loop.role != "epochs")
            )
    return "\n".join(lines)


def _diff(found: Loops) -> str:
    """Return the edit, for the files as they are now."""
    by_file: dict[tuple[str, str], list[Loop]] = collections.defaultdict(list)
    for loop in found.all:
        by_file[loop.path if loop.is_installed else loop.file, loop.path].append(loop)
    diffs = []
    for (name, path), in_file in by_file.items():
        text = source.read(path)
        roles: dict[source.Statement, Role] = {}
        for loop in in_file:
            statement = text.find(loop)
            if statement is None:
                raise ResumerError(f"{path} cannot be read here, or no longer has the loop `{loop.head}`.")
            roles[statement] = loop.role
        diffs.append(edit.diff(name, text, roles))
    return "".join(diffs)
