"""Link a folder's new name to the first attempt's folder while it runs, for child programs and compiled code."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

import xxhash

from resumer.rundir import files


class Links:
    """Keeps a record of each link in `folder`, so that all ranks know it, and a kill does not leave it for good."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def add(self, new: str, first: str) -> None:
        """Make the link, unless the name is taken by now."""
        files.make_folder(self._folder)
        with contextlib.suppress(FileExistsError):
            os.symlink(first, new)
            files.replace(self._folder / xxhash.xxh3_64_hexdigest(os.fsencode(new)), f"{new}\0{first}")

    def all(self) -> dict[str, str]:
        pairs = (os.fsdecode(record.read_bytes()).split("\0") for record in self._folder.glob("[!.]*"))
        return {new: first for new, first in pairs if os.path.islink(new) and os.readlink(new) == first}

    def remove(self, is_the_runs: Callable[[str], bool]) -> None:
        """Remove the links. One stays if another run may have come through it, as into a folder for the day."""
        for new, first in self.all().items():
            with contextlib.suppress(OSError):
                if all(is_the_runs(f"{first}/{name}") for name in files.folders(Path(first))):
                    os.unlink(new)
