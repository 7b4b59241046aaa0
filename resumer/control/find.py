"""What RUN means on the command line: a run directory, a job file, or a run's name."""

from __future__ import annotations

import contextlib
import difflib
import os
import re
from pathlib import Path

from resumer.errors import InputError, ResumerError
from resumer.rundir import registry
from resumer.rundir.layout import RunDir

_SET_ASIDE = re.compile(r"\.old-[0-9]{8}-[0-9]{6}(-[0-9]+)?$")


def find_runs(text: str) -> list[RunDir]:
    """Return the runs that a word stands for: more than one only for a sweep, or a folder of runs."""
    path = Path(os.path.realpath(text))
    if os.path.isfile(path):
        return _of_job_file(Path(text))
    if RunDir(path).exists():
        return [RunDir(path)]
    if found := _in_this_project(text) or _in_folder(path):
        return found
    names: set[str] = set()
    homes: dict[Path, list[RunDir]] = {}  # The runs of this name, by their own folder or their sweep's
    for run in registry.known():
        with contextlib.suppress(ResumerError, OSError):
            name = run.identity().name
            names.add(name)
            if name == text or name.startswith(f"{text}/"):
                homes.setdefault(run.path if name == text else run.path.parent, []).append(run)
    counterparts = (_counterpart_here(home, runs[0]) for home, runs in homes.items())
    here = {home: runs for home in counterparts if home and (runs := _in_folder(home))}
    homes = here or homes
    if len(homes) > 1:
        listed = "".join(f"\n  {home}" for home in homes)
        raise InputError(f"{len(homes)} runs are named {text}. Give the directory of one:{listed}")
    if homes:
        return next(iter(homes.values()))
    close = difflib.get_close_matches(text, names, n=1)
    hint = f"Did you mean {close[0]}?" if close else "`resumer status` lists your runs."
    raise InputError(f"{text} is not a run directory, a job file or the name of a run. {hint}")


def _in_this_project(name: str) -> list[RunDir]:
    """Return the runs at this name's default place. The current folder may lie anywhere inside the project."""
    if not name or name.startswith(("/", ".")):
        return []
    for folder in (Path.cwd(), *Path.cwd().parents):
        if os.path.isdir(folder / "runs"):
            return _in_folder(Path(os.path.realpath(folder / "runs" / name)))
    return []


def _counterpart_here(home: Path, run: RunDir) -> Path | None:
    """Return `home` if its run was submitted from this folder, or else the same place in this copy of the project."""
    submission = run.recorded_submission()
    if not submission or not submission.job_file:
        return None
    project = Path(os.path.realpath(submission.job_file)).parent
    if project == Path.cwd():
        return home
    return Path.cwd() / home.relative_to(project) if home.is_relative_to(project) else None


def find_run(text: str) -> RunDir:
    runs = find_runs(text)
    if len(runs) > 1:
        raise InputError(f"{text} stands for {len(runs)} runs. Name one of them, such as {runs[0].path}.")
    return runs[0]


def _in_folder(path: Path) -> list[RunDir]:
    """Return the runs in a folder, less those that `--fresh` has set aside."""
    runs = registry.under(path, depth=2) if os.path.isdir(path) else []
    return [run for run in runs if run.path == path or not _SET_ASIDE.search(run.path.name)]


def _of_script(path: Path) -> list[RunDir]:
    """Return the runs that `resumer sbatch` has made of a script."""
    runs = []
    for run in registry.known():
        with contextlib.suppress(ResumerError, OSError):
            submission = run.recorded_submission()
            if submission and submission.job_file and path.samefile(submission.job_file):
                runs.append(run)
    return runs


def _of_job_file(path: Path) -> list[RunDir]:
    from resumer.job.load import load  # YAML is slow to import, and `status` is often given none.

    with path.open("rb") as text:
        if text.read(2) == b"#!" and (runs := _of_script(path)):
            return runs
    if path.name == "job.yaml" and (beside := RunDir(Path(os.path.realpath(path.parent)))).exists():
        return [beside]
    file = load(path)
    if runs := [run for member in file.members if (run := RunDir(member.run_dir)).exists()]:
        return runs
    raise InputError(f"{path} has not been submitted: {file.job.run_dir} holds no run.")
