"""`resumer.load`."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any, Literal

from resumer.checkpoint.interop.load import find, read
from resumer.checkpoint.reader import Checkpoint
from resumer.mirror import pull
from resumer.mirror.bucket import Bucket, is_url


def load(
    path: str | os.PathLike[str], *, step: int | Literal["best"] | None = None, rank: int = 0
) -> dict[str, Any]:
    """Read the named state in a checkpoint onto the CPU. Needs no process group, and checks every byte.

    Args:
        path: A run directory, one checkpoint's folder, or the URL of a run's mirror.
        step: Which of a run's checkpoints: its step, or "best" by the job's `keep_best`. By default the newest.
        rank: Whose value to give for state that differs by rank. Sharded tensors are joined.

    Returns:
        Each object's state, by the name that it was tracked under, or else that of its variable.

    Raises:
        ResumerError: There is no such checkpoint, or it is damaged.

    Example:
        model.load_state_dict(resumer.load("runs/gpt")["model"])
    """
    if not is_url(path):
        return read(find(Path(path), step), rank)
    with contextlib.closing(pull.choose(Bucket(str(path).rstrip("/")), step)) as folder:
        return read(Checkpoint(folder, folder.manifest()), rank)
