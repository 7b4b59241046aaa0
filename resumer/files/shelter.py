"""Keep the run's outputs safe from a shell's lines ahead of the training, which every attempt runs again.

A line such as `rm -rf out` or `date > log` is meant for the first start, and no journal sees it. So the lead gives
each output a second name before it starts the script. When the set-up is over, rank 0 brings back what the shell has
removed or written anew. Another run may have written the file instead, so no content is ever dropped.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from resumer.errors import Refused
from resumer.files import history, rollback
from resumer.files.history import Entry, Kind, stamp_of
from resumer.files.scope import Scope, some_of
from resumer.rundir import files
from resumer.rundir.layout import AttemptDir, RunDir, token

_PIECE_BYTES = 1024**2


@dataclass
class _File:
    path: str
    second_name: str
    stamp: str
    is_of_training: bool
    """Training has changed it. A set-up can make the other files again."""
    is_of_shell: bool
    """The shell had written it in the first attempt too."""


@dataclass
class _Record:
    """.files/shelter.json, which exists from `protect` until `release`."""

    run: str
    workdir: str
    name: str
    """Of each folder that holds second names."""
    folders: list[str] = field(default_factory=list)
    files: list[_File] = field(default_factory=list)


def protect(run: RunDir, attempt: AttemptDir, workdir: str, ignored: Collection[str] = ()) -> None:
    """Give each of the run's outputs a second name. Call `release` first. Raises Refused if that fails."""
    past = history.read(run, attempt.number, workdir)
    past.forget(Scope(past.run, workdir, ignored).is_ignored)
    by_path = past.by_path()
    of_parent = {path for path, stamps in past.stamps.items() if not stamps}  # A fork has not written them.
    record = _Record(past.run, workdir, f".resumer-shelter-{token()}")
    try:
        for path in sorted(by_path.keys() - of_parent):
            stamp = stamp_of(path)
            if stamp == "folder":
                record.folders.append(path)
            elif stamp:
                second_name = f"{_place_for(path, run)}/{record.name}/{len(record.files)}"
                is_of_shell = _was_written_by_shell(by_path[path], run)
                record.files.append(_File(path, second_name, stamp, path in past.stamps, is_of_shell))
        if record.folders or record.files:
            files.write_record(_record_of(run), record)
        for file in record.files:
            Path(file.second_name).parent.mkdir(0o700, exist_ok=True)
            history.keep(file.path, file.second_name, may_link=_link_suffices(by_path[file.path]))
    except OSError as error:
        raise Refused(
            f"the script's outputs could not be kept safe from its first lines: {error}\n"
            "The script was not started. Make room, or mend the permissions, and resume the run."
        ) from None


def _record_of(run: RunDir) -> Path:
    return history.folder_of(run) / "shelter.json"


def _place_for(path: str, run: RunDir) -> Path:
    """Return a folder from which a link can reach the file: in the run, or the topmost writable one there."""
    device = os.lstat(path).st_dev
    if device != run.path.stat().st_dev:
        for folder in reversed(Path(path).parents):
            if folder.stat().st_dev == device and os.access(folder, os.W_OK):
                return folder
    return history.folder_of(run)


def _link_suffices(entries: list[Entry]) -> bool:
    """Return False for a log, and for a file that was there ahead of Python. A shell writes those in place."""
    return entries[0].kind is Kind.ABSENT and all(entry.kind is not Kind.LENGTH for entry in entries)


def _was_written_by_shell(entries: list[Entry], run: RunDir) -> bool:
    """Return whether the file's first version dates from that attempt's start, and no other run has shared it since."""
    first = entries[0]
    is_shared = any(entry.kind is Kind.DISTURBED for entry in entries)
    if first.kind not in (Kind.KEPT, Kind.LENGTH) or is_shared:
        return False
    attempt = run.attempt(first.attempt)
    progress = attempt.progress()
    if not (progress and progress.loop_entered):
        return False
    launched = history.lstat(f"{attempt.path}/launch.json")
    modified = int(first.stamp.split()[1]) / 1e9
    return launched is not None and launched.st_mtime <= modified <= progress.loop_entered


def release(run: RunDir, attempt: AttemptDir, workdir: str, tell: Callable[[str], object]) -> None:
    """Bring back what the shell has removed or written anew, and drop the second names. Raises Refused on failure."""
    record = files.read_record(_record_of(run), _Record)
    if record is None:
        return
    moved = history.mover(record.run, record.workdir, str(history.folder_of(run).parent), workdir)
    aside = f"{attempt.path}/files/{record.name.removeprefix('.resumer-')}"
    by_sentence: dict[str | None, list[str]] = {}
    try:
        for folder in record.folders:
            with contextlib.suppress(FileExistsError, NotADirectoryError):
                os.makedirs(moved(folder))
        for file in record.files:
            file.path = moved(file.path)
            file.second_name = moved(file.second_name)
            by_sentence.setdefault(_put_right(file, aside), []).append(file.path)
        for shelter in {os.path.dirname(file.second_name) for file in record.files}:
            shutil.rmtree(shelter, ignore_errors=True)
        rollback.order_by_age(file.path for file in record.files)
        _record_of(run).unlink(missing_ok=True)
        files.sync_directory(history.folder_of(run))
    except OSError as error:
        raise Refused(
            f"the outputs that the script's first lines have removed could not be brought back: {error}\n"
            "None is lost. Make room, or mend the permissions, and resume the run."
        ) from None
    for sentence, paths in by_sentence.items():
        if sentence:
            tell(f"{sentence}: {some_of(paths)}")


def _put_right(file: _File, aside: str) -> str | None:
    """Decide between the file as it is now and its second name. Return a sentence, if the user should know."""
    path = file.path
    is_there = files.exists_now(path)
    if stamp_of(path) == file.stamp:
        return None
    if not files.exists_now(file.second_name) or stamp_of(file.second_name) != file.stamp:
        size = file.stamp.split()[0]  # A symbolic link's stamp has none.
        has_grown = is_there and size.isdecimal() and os.lstat(path).st_size > int(size)
        is_lost = file.is_of_training and not has_grown
        return "warning: changed since the script began, and not kept" if is_lost else None
    if not is_there or begins_with(file.second_name, path):
        _bring_back(file)
        return "brought back what the script's first lines had removed or emptied"
    if not file.is_of_training or begins_with(path, file.second_name):
        return None
    if file.is_of_shell and stamp_of(path) != "folder":
        history.keep(path, aside + path, may_link=True)
        _bring_back(file)
        return (
            f"brought back what the script's first lines had written over, whose own versions are in {aside}"
        )
    history.keep(file.second_name, aside + path, may_link=True)
    return f"warning: written anew since the script began, with the earlier versions in {aside}"


def begins_with(path: str, other: str) -> bool:
    """Return whether the first file begins with all the bytes of the other."""
    if not all(os.path.isfile(name) and not os.path.islink(name) for name in (path, other)):
        return False
    with open(path, "rb") as whole, open(other, "rb") as start:
        while piece := start.read(_PIECE_BYTES):
            if whole.read(len(piece)) != piece:
                return False
    return True


def _bring_back(file: _File) -> None:
    with rollback.draft_for(file.path) as draft:
        # After `mv`, training must not write to the backup.
        is_only_name = os.lstat(file.second_name).st_nlink == 1
        history.keep(file.second_name, draft, may_link=is_only_name)
        os.rename(draft, file.path)
    files.sync_directory(Path(file.path).parent)
