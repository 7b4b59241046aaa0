"""Keep the run's outputs safe from a shell's lines ahead of the training, which every attempt runs again.

A line such as `rm -rf out` or `: > log.csv` is meant for the first start, and no journal sees it. So the lead gives
each output a second name before it starts the script. When the set-up is over, rank 0 brings back what is gone or was
cut short, which overwrites nothing that the file did not have before.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from resumer.errors import Refused
from resumer.files import history, rollback
from resumer.files.history import LARGE_BYTES, Entry, Kind, stamp_of
from resumer.rundir import files, typed
from resumer.rundir.layout import AttemptDir, RunDir, token

_PIECE_BYTES = 1024**2


@dataclass
class _Record:
    """.files/shelter.json, which exists from `protect` until `release`."""

    folders: list[str] = field(default_factory=list)
    second_names: dict[str, str] = field(default_factory=dict)
    """By the file's own path."""
    of_training: list[str] = field(default_factory=list)
    """The files that training has changed. A set-up can make the others again."""


@dataclass
class Outcome:
    brought_back: list[str] = field(default_factory=list)
    set_aside: list[str] = field(default_factory=list)
    """Those files have other content now. What they had is in the attempt's folder."""


def protect(run: RunDir, attempt: AttemptDir, workdir: str) -> None:
    """Give each of the run's outputs a second name. Raises Refused if that fails."""
    release(run, attempt)  # A lead may have been killed between the two.
    past = history.read(run, attempt.number, workdir)
    by_path = past.by_path()
    of_parent = {path for path, stamps in past.stamps.items() if not stamps}  # A fork has not written them.
    name = f".resumer-shelter-{token()}"
    record = _Record()
    try:
        for path in sorted((by_path.keys() | past.stamps.keys()) - of_parent):
            if stamp_of(path) == "folder":
                record.folders.append(path)
            elif stamp_of(path):
                record.second_names[path] = f"{_place_for(path, run)}/{name}/{len(record.second_names)}"
        record.of_training = sorted(past.stamps.keys() & record.second_names.keys())
        if record.folders or record.second_names:
            typed.write(_record_of(run), record)
        for path, second_name in record.second_names.items():
            history.keep(path, second_name, may_link=not _may_be_emptied(by_path.get(path, [])))
    except OSError as error:
        raise Refused(
            f"the script's outputs could not be kept safe from its first lines: {error}\n"
            "The script was not started. Make room, or mend the permissions, and resume the run."
        ) from None


def release(run: RunDir, attempt: AttemptDir) -> Outcome:
    """Bring back what the script has removed or emptied, and drop the second names. Raises Refused if that fails."""
    outcome = Outcome()
    record = typed.read(_record_of(run), _Record)
    if record is None:
        return outcome
    of_training = set(record.of_training)
    try:
        for folder in record.folders:
            with contextlib.suppress(FileExistsError, NotADirectoryError):
                os.makedirs(folder)
        for path, second_name in record.second_names.items():
            if not files.exists_now(second_name) or stamp_of(path) == stamp_of(second_name):
                continue
            if not files.exists_now(path) or _begins_with(second_name, path):
                _bring_back(second_name, path)
                outcome.brought_back.append(path)
            elif path in of_training and not _begins_with(path, second_name):
                history.keep(second_name, f"{attempt.path}/files/before{path}", may_link=True)
                outcome.set_aside.append(path)
        for shelter in set(map(os.path.dirname, record.second_names.values())):
            shutil.rmtree(shelter, ignore_errors=True)
        rollback.order_by_age(record.second_names)
        _record_of(run).unlink(missing_ok=True)
        files.sync_directory(history.folder_of(run))
    except OSError as error:
        raise Refused(
            f"the outputs that the script's first lines have removed could not be brought back: {error}\n"
            "None is lost. Make room, or mend the permissions, and resume the run."
        ) from None
    return outcome


def _record_of(run: RunDir) -> Path:
    return history.folder_of(run) / "shelter.json"


def _place_for(path: str, run: RunDir) -> Path:
    """Return a folder from which a link can reach the file: in the run, or else in the user's topmost folder there."""
    device = os.lstat(path).st_dev
    if device != run.path.stat().st_dev:
        for folder in reversed(Path(path).parents):
            facts = folder.stat()
            if (facts.st_dev, facts.st_uid) == (device, os.getuid()):
                return folder
    return history.folder_of(run)


def _may_be_emptied(entries: list[Entry]) -> bool:
    """Return whether the file was there ahead of Python. The shell may then empty it, and a link with it."""
    if not entries:
        return False
    first = entries[0]
    return first.kind is Kind.LENGTH or (first.kind is Kind.KEPT and first.size <= LARGE_BYTES)


def _begins_with(path: str, other: str) -> bool:
    """Return whether the first file begins with all the bytes of the other."""
    if not all(os.path.isfile(name) and not os.path.islink(name) for name in (path, other)):
        return False
    with open(path, "rb") as whole, open(other, "rb") as start:
        while piece := start.read(_PIECE_BYTES):
            if whole.read(len(piece)) != piece:
                return False
    return True


def _bring_back(second_name: str, path: str) -> None:
    folder, name = os.path.split(path)
    draft = Path(folder, f".{name[:200]}.resumer")
    draft.unlink(missing_ok=True)
    history.keep(second_name, str(draft), may_link=True)
    draft.rename(path)
    files.sync_directory(Path(folder))
