"""Run the user's script or module as `python` would, but from the run's copy of the code."""

from __future__ import annotations

import os
import runpy
import sys
from dataclasses import replace
from pathlib import Path

from resumer.errors import InputError
from resumer.files.code_copy import CodeCopy
from resumer.job import placeholders, secrets
from resumer.job.spec import console_script
from resumer.porting.source import Project
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Launch


def code_copy(launch: Launch, run: RunDir) -> CodeCopy | None:
    if launch.code_root and not run.older_ways().reads_project_configs:
        return CodeCopy(Path(launch.code_root), run.code, is_resume=launch.is_resume)
    return None


def project_of(launch: Launch, run: RunDir) -> Project:
    root = Path(launch.code_root or launch.workdir)
    return Project(Path(launch.workdir), root, run.code if launch.code_root else root)


def with_target(launch: Launch, run: RunDir, target: list[str]) -> Launch:
    """Return the launch for a process that the user's own script has started, with its code in the run's copy."""
    kind, name, *args = target
    folder = os.getcwd()
    if kind == "script":
        file = Path(os.path.realpath(name))
        copy = project_of(launch, run).copy_of(file)
        name = name if copy == file else str(copy)
        folder = str(copy.parent)
    elif launch.code_root:
        folder = _in_snapshot(folder, launch.code_root, run.code)
    return replace(launch, target=[kind, name, *args], import_from=folder, name=None)


def run_script(launch: Launch, run: RunDir) -> None:
    kind, name, *args = launch.target
    if launch.name is not None:
        args = [placeholders.fill_argument(word, run.path, launch.name, os.environ) for word in args]
    if sys.path[0] in ("", os.getcwd()):
        del sys.path[0]
    if launch.code_root:
        sys.path[:] = [_in_snapshot(entry, launch.code_root, run.code) for entry in sys.path]
        sys.path.append(str(run.code))  # ahead of the import hook of an editable install
    if kind == "installed":
        name = _find_installed(name)
    sys.path.insert(0, os.path.dirname(name) if kind == "installed" else launch.import_from)
    sys.argv = [name, *secrets.reveal(args, os.environ)]
    try:
        if kind == "module":
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(name, run_name="__main__")
    except SystemExit as leaving:
        if leaving.code not in (0, None):
            raise


def _find_installed(name: str) -> str:
    path = console_script(name)
    if path is None:
        raise InputError(
            f"script: {name} is not a file, nor a console script of {sys.executable}. Install it."
        )
    return path


def _in_snapshot(entry: str, root: str, snapshot: Path) -> str:
    path = Path(os.path.abspath(entry))
    copy = snapshot / path.relative_to(root) if path.is_relative_to(root) else path
    return str(copy) if copy != path and copy.is_dir() else entry
