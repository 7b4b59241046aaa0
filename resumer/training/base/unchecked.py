"""A large checkpoint is read once, and checked on its way into the tensors.

Damage then shows only when the script has built its model, and part of the state is overwritten. So the attempt
ends, and the supervisor starts another, which checks all bytes first and falls back to the checkpoint before.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from resumer.checkpoint import check
from resumer.errors import Damaged
from resumer.ipc.status_page import Outcome, RankStatus
from resumer.rundir import files

LARGE_BYTES = 64 * 1024**2
"""Checking less than this first takes no time worth saving."""


class Unchecked:
    """This process's files of a checkpoint whose headers hold, and whose other bytes nobody has read yet."""

    def __init__(self, paths: Sequence[Path], page: RankStatus) -> None:
        self._paths = paths
        self._page = page
        self._stopped = threading.Event()

    def read_ahead(self) -> None:
        """Start to fill the page cache, where there is one, while the script sets itself up."""
        if self._paths and files.has_page_cache(self._paths[0]):
            threading.Thread(target=self._read_ahead, name="resumer-read-ahead", daemon=True).start()

    def _read_ahead(self) -> None:
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
            for path in self._paths:
                with path.open("rb") as file:
                    while not self._stopped.is_set() and os.sendfile(
                        nowhere.fileno(), file.fileno(), None, check.BATCH_BYTES
                    ):
                        self._page.beat()

    def stop_reading_ahead(self) -> None:
        self._stopped.set()

    @contextlib.contextmanager
    def reading(self, folder: object) -> Iterator[None]:
        """End the process at once if the block finds damage, so that no handler of the script's can go on."""
        try:
            yield
        except Damaged as problem:
            self._page.fail(Outcome.DAMAGED, f"{folder} is damaged: {problem}.")
            os._exit(1)
