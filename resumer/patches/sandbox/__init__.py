"""Keep a trial run, as `resumer verify` makes them, from changing the user's files.

`overlay` holds what the script writes, `redirect` sends Python's file functions there, and `landlock` has the
kernel refuse every other write.
"""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from pathlib import Path

from resumer.patches import base
from resumer.patches.sandbox import landlock, redirect
from resumer.patches.sandbox.overlay import Overlay

_CACHE_VARIABLES = (
    *("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "TORCH_EXTENSIONS_DIR"),
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"),
)
_CACHE_FOLDERS = ("~/.cache", "~/.triton", "~/.nv")


def install(run: Path, node_folder: str, *more: str) -> base.Undo:
    """Call it before any thread starts. The kernel's part lasts as long as the process, and its children have it.

    Args:
        run: The trial's run directory. All of its ranks and attempts share one overlay in it.
        node_folder: A folder on this node that is removed when the attempt ends.
        more: Other folders that stay writable.
    """
    os.makedirs(temporary := os.path.join(node_folder, "tmp"), exist_ok=True)
    os.environ["TMPDIR"], tempfile.tempdir = temporary, None
    sys.dont_write_bytecode = True
    writable = [os.path.realpath(each) for each in (str(run), node_folder, *more, *_caches())]
    overlay = Overlay(os.path.join(writable[0], "overlay"), writable)
    if landlock.available():
        landlock.allow_writes_only_in([*writable, "/dev", "/proc"])
    return redirect.install(overlay)


def _caches() -> list[str]:
    """Downloads and compiled kernels. Compiled code fills these folders, and the real run will want them too."""
    named = [os.path.expanduser(os.environ[name]) for name in _CACHE_VARIABLES if os.environ.get(name)]
    usual = [os.path.expanduser(each) for each in _CACHE_FOLDERS]
    for folder in (*named, usual[0]):
        with contextlib.suppress(OSError):
            os.makedirs(folder, exist_ok=True)
    return [each for each in named + usual if not Path.cwd().is_relative_to(os.path.realpath(each))]
