"""Find a run's checkpoints, measure them, and check them."""

from __future__ import annotations

import contextlib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from resumer.checkpoint.format import manifest as manifests
from resumer.checkpoint.format.manifest import DiskFolder, FileEntry, Folder, Manifest
from resumer.checkpoint.format.rankfile import BLOCK, Block, RankFile, adjacent, over
from resumer.checkpoint.threads import in_parallel
from resumer.errors import Damaged
from resumer.rundir import files
from resumer.rundir.layout import RunDir

BATCH_BYTES = 32 * 1024**2
REPLACEMENT = ".next"

T = TypeVar("T")


def folder_name(step: int) -> str:
    return f"step-{step:09}"


def candidates(checkpoints: Path) -> list[DiskFolder]:
    """List the checkpoints, newest first. A replacement of a step comes before what it replaces."""
    if checkpoints.is_symlink():
        raise Damaged(f"{checkpoints} is a link. To keep checkpoints elsewhere, set run_dir.")
    try:
        names = os.listdir(checkpoints)
    except FileNotFoundError:
        return []
    matches = (re.fullmatch(rf"step-([0-9]{{9,18}})({re.escape(REPLACEMENT)})?", name) for name in names)
    found = (DiskFolder(checkpoints / match[0], int(match[1])) for match in matches if match)
    ours = (folder for folder in found if is_ours(folder.path))
    return sorted(ours, key=lambda folder: (folder.step, folder.path), reverse=True)


def is_ours(folder: Path) -> bool:
    """Return whether resumer wrote this folder, whole or damaged. A script may keep folders of its own beside ours."""
    if os.path.lexists(folder / manifests.file_name(0)):
        return True
    try:
        if any(manifests.is_our_file(name) for name in os.listdir(folder) if name != manifests.NAME):
            return True
        return '"run_id"' in files.tail(folder / manifests.NAME, files.MAX_RECORD_BYTES)
    except (FileNotFoundError, NotADirectoryError, Damaged):
        return False


def other_files(folder: Path) -> list[str]:
    """Return what a script has put into a checkpoint's folder."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return sorted(name for name in os.listdir(folder) if not manifests.is_our_file(name))
    return []


def loop_end_name(loop: int) -> str:
    return f"end-of-loop-{loop + 1}"


def newest_manifest(checkpoints: Path) -> Manifest | None:
    for candidate in candidates(checkpoints):
        with contextlib.suppress(Damaged):
            return candidate.manifest()
    return None


def check_sizes(folder: Path, entries: Iterable[FileEntry]) -> None:
    for entry in entries:
        try:
            size = os.lstat(folder / entry.name).st_size
        except FileNotFoundError:
            raise Damaged(f"{entry.name} is missing") from None
        if size != entry.size:
            raise Damaged(f"{entry.name} has {size} bytes in place of {entry.size}")


def check_bytes(
    folder: Folder, entries: Iterable[FileEntry], beat: Callable[[], None] = lambda: None
) -> None:
    def check(work: tuple[RankFile, Sequence[Block]]) -> None:
        check_blocks(*work)
        beat()

    opened = (RankFile(folder, entry) for entry in entries)
    in_parallel(
        check, [(file, batch) for file in opened for batch in batched(file.all_blocks(), lambda b: b.size)]
    )


def check_blocks(file: RankFile, blocks: Iterable[Block]) -> None:
    buffer = memoryview(bytearray(BLOCK))
    file.read(over(buffer, group) for group in adjacent(blocks, lambda block: block))


def batched(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    batch: list[T] = []
    size = 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= BATCH_BYTES:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def bytes_held(run: RunDir) -> int:
    """Return the size of a run's checkpoints. A file that several link to counts once."""
    return sum({facts.st_ino: facts.st_size for facts in _stats([run.checkpoints])}.values())


def bytes_freed_by(folders: Iterable[Path]) -> int:
    """Return the bytes that removing these would free.

    A file stays while a checkpoint that is kept, or a fork, links to it.
    """
    found = _stats(folders)
    links = Counter(facts.st_ino for facts in found)
    return sum(
        {facts.st_ino: facts.st_size for facts in found if links[facts.st_ino] >= facts.st_nlink}.values()
    )


def _stats(folders: Iterable[Path]) -> list[os.stat_result]:
    found = []
    for parent, _, names in (level for folder in folders for level in os.walk(folder)):
        with contextlib.suppress(FileNotFoundError):
            found += [os.lstat(os.path.join(parent, name)) for name in names]
    return found
