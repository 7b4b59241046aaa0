"""Decide which files of a run stay out of its mirror, and who may read the others."""

from __future__ import annotations

import functools
import stat
from collections.abc import Iterable
from pathlib import Path

from resumer.job import secrets
from resumer.rundir import copies, files
from resumer.rundir.code_snapshot import MAX_CONFIG_BYTES
from resumer.rundir.layout import RunDir

_GROUP_OR_OTHERS = stat.S_IRGRP | stat.S_IROTH


def withheld(run: RunDir) -> list[Path]:
    """Return the files of the code snapshot that hold secrets.

    A run cannot be rebuilt without its source, so that stays out only if it spells out a secret, and its mode or
    its name marks it too.
    """
    suffixes = copies.SOURCE | copies.CONFIG
    copied = [
        path for path in copies.files_in(run.code) if path.suffix in suffixes or path.name.startswith(".")
    ]
    is_private = {path: not path.stat().st_mode & _GROUP_OR_OTHERS for path in copied}
    source = [path for path in copied if path.suffix in copies.SOURCE]
    # Under umask 077 all files are private, and a mode says nothing.
    modes_tell = 2 * sum(is_private[path] for path in source) <= len(source)
    secret = []
    for path in copied:
        is_guarded = modes_tell and is_private[path]
        is_marked = is_guarded or any(map(secrets.is_secret_file, path.relative_to(run.code).parts))
        if path.suffix in copies.SOURCE - {".sh"}:
            stays_out = is_marked and _holds_secret(path, path.stat().st_ctime_ns)
        else:
            stays_out = is_marked or _holds_secret(path, path.stat().st_ctime_ns)
        if stays_out:
            secret.append(path)
    return secret


@functools.cache
def _holds_secret(path: Path, version: int) -> bool:
    """Read the file, once for each `version`. One with no suffix, such as `.wandb`, may be a key and nothing else."""
    with files.open_plain(path) as file:
        text = file.read(MAX_CONFIG_BYTES).replace(b"\0", b"").decode(errors="replace")
    return secrets.are_in(text, bare=not path.suffix)


def allowed_mode(run: RunDir, paths: Iterable[Path]) -> int:
    """Return the mode bits of those who can reach the run, and can read all of these paths."""
    needs = [(folder, stat.S_IXOTH) for folder in (run.path, *run.path.parents)]
    needs += [(path, stat.S_IROTH) for path in paths]
    allowed = 0o777
    for path, bit_of_others in needs:
        mode = path.stat().st_mode
        if not mode & bit_of_others:
            allowed &= ~stat.S_IRWXO
            if not mode & (bit_of_others << 3):
                allowed &= ~stat.S_IRWXG
    return allowed
