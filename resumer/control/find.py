"""What RUN means on the command line: a run directory, a job file, or a run's name."""

from __future__ import annotations

import contextlib
import difflib
import os
from pathlib import Path

from resumer.errors import InputError, ResumerError
from resumer.rundir import registry
from resumer.rundir.layout import RunDir


def find_runs(text: str) -> list[RunDir]:
    """More than one only for a sweep, or a folder of runs."""
    path = Path(os.path.realpath(text))
    if os.path.isfile(path):
        return _of_job_file(Path(text))
    if RunDir(path).exists():
        return [RunDir(path)]
    names: dict[str, list[RunDir]] = {}
    for run in registry.known():
        with contextlib.suppress(ResumerError, OSError):
            names.setdefault(run.identity().name, []).append(run)
    named = names.get(text, [])
    if len(named) > 1:
        here = [run for run in named if run.path.parent.parent == Path.cwd()]
        if len(here) != 1:
            listed = "".join(f"\n  {run.path}" for run in named)
            raise InputError(f"{len(named)} runs are named {text}. Give the directory of one:{listed}")
        return here
    members = [run for name, runs in names.items() if name.startswith(f"{text}/") for run in runs]
    if found := named or members or _in_folder(path) or _in_folder(Path.cwd() / "runs" / text):
        return found
    close = difflib.get_close_matches(text, names, n=1)
    hint = f"Did you mean {close[0]}?" if close else "`resumer status` lists your runs."
    raise InputError(f"{text} is not a run directory, a job file or the name of a run. {hint}")


def find_run(text: str) -> RunDir:
    runs = find_runs(text)
    if len(runs) > 1:
        raise InputError(f"{text} stands for {len(runs)} runs. Name one of them, such as {runs[0].path}.")
    return runs[0]


def _in_folder(path: Path) -> list[RunDir]:
    return registry.under(path, depth=2) if os.path.isdir(path) else []


def _of_job_file(path: Path) -> list[RunDir]:
    from resumer.job.load import load  # YAML is slow to import, and `status` is often given none.

    if path.name == "job.yaml" and (beside := RunDir(Path(os.path.realpath(path.parent)))).exists():
        return [beside]
    file = load(path)
    if runs := [run for member in file.members if (run := RunDir(member.run_dir)).exists()]:
        return runs
    raise InputError(f"{path} has not been submitted: {file.job.run_dir} holds no run.")
