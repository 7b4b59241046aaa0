"""Keep a trial run, as `resumer verify` makes them, from changing the user's files.

A layer beneath the view sends every write to a scratch folder, and `sandbox.py` has the kernel refuse those that it
does not see.
"""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from resumer.files import calls, functions, sandbox
from resumer.files.history import Version
from resumer.files.layer import KERNEL, Layer
from resumer.files.scratch import Scratch, Use
from resumer.patches import base

_COMPILER_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "TORCH_EXTENSIONS_DIR")


class Trial(Layer):
    """Discards every write outside the `writable` folders, one of which holds `root`."""

    def __init__(
        self, root: str, writable: Sequence[str], earlier: Mapping[str, Version | None] | None = None
    ) -> None:
        super().__init__(Scratch(root, earlier))
        self._writable = (*(f"{folder}/" for folder in writable), *KERNEL)
        calls.endings = ("",)

    def discards(self, path: str, use: Use) -> bool:
        return not f"{path}/".startswith(self._writable)

    def resolve(self, path: str, follow: bool = True, links: int = 0) -> str:
        is_resolved = path.startswith(f"{self._writable[0]}.files/scratch-") and "/../" not in path
        return path if is_resolved else super().resolve(path, follow, links)  # The view has done that.

    def find(self, path: str) -> str:
        return super().find(path) if self.discards(path, Use.READ) else path


def install(
    run: Path, node_folder: str, *more: str, earlier: Mapping[str, Version | None] | None = None
) -> base.Undo:
    """Call it before any thread starts. The kernel's part lasts as long as the process, and its children have it.

    Args:
        run: The trial's run directory. All of its ranks and attempts share one scratch folder in it.
        node_folder: A folder on this node that is removed when the attempt ends.
        more: Other folders that stay writable.
        earlier: Versions to show in place of the real files, with None for each that is hidden.
    """
    temporary = os.path.join(node_folder, "tmp")
    os.makedirs(temporary, exist_ok=True)
    os.environ["TMPDIR"] = temporary
    tempfile.tempdir = None
    for name in _COMPILER_CACHES:
        os.environ[name] = os.path.join(node_folder, name.lower())
    sys.dont_write_bytecode = True
    writable = [os.path.realpath(folder) for folder in (str(run), node_folder, *more, *_downloads())]
    if sandbox.has_landlock():
        sandbox.allow_writes_only_in([*writable, "/dev", "/proc"])
    sandbox.ignore_changes_of_attributes()
    # Only the scratch folder has what a trial saves, so `safe_open` has to look there too.
    functions.COMPILED["safetensors"] = functions.COMPILED["safetensors.torch"]
    undo = contextlib.ExitStack()
    undo.callback(base.replace_function(os, "utime", _require_file))
    undo.callback(functions.install(Trial(f"{writable[0]}/.files/trial", writable, earlier)))
    return undo.close


def _require_file(
    path: Any, *_: object, dir_fd: int | None = None, follow_symlinks: bool = True, **__: object
) -> None:
    """Raise if there is no such file. The kernel's filter lets `utime` succeed, and `Path.touch` would make none."""
    os.stat(path, dir_fd=dir_fd, follow_symlinks=follow_symlinks)


def _downloads() -> list[str]:
    """Return the folders that only libraries fill, with files named by their content. The real run wants those too."""
    env = os.environ
    cache = Path(env.get("XDG_CACHE_HOME") or "~/.cache")
    hugging_face = Path(env.get("HF_HOME") or cache / "huggingface")
    folders = [
        env.get("HF_HUB_CACHE") or hugging_face / "hub",
        env.get("HF_DATASETS_CACHE") or hugging_face / "datasets",
        env.get("HF_XET_CACHE") or hugging_face / "xet",
        Path(env.get("TORCH_HOME") or cache / "torch", "hub"),
    ]
    found = [os.path.realpath(os.path.expanduser(folder)) for folder in folders]
    for folder in found:
        with contextlib.suppress(OSError):
            os.makedirs(folder, exist_ok=True)
    return [folder for folder in found if not Path.cwd().is_relative_to(folder)]
