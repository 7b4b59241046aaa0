"""Spread a mirror's uploads over the job's nodes. Whatever a node has not sent, the lead sends itself."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Mapping
from pathlib import Path

from resumer.checkpoint.format import rankfile
from resumer.checkpoint.format.manifest import DiskFolder
from resumer.errors import ResumerError
from resumer.ipc.messages import Upload, Uploaded
from resumer.mirror.bucket import Bucket
from resumer.mirror.contents import Chunks, Digests
from resumer.supervisor.monitor import Monitor


class SharedUpload:
    """The lead's side. Its sending thread calls `ask`, and its main thread the others."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._nodes = 0
        """Of the attempt that is under way."""
        self._orders: list[Upload] = []
        self._answers: list[Uploaded] = []

    def ask(self, url: str, folder: Path) -> Digests:
        with self._changed:
            if self._nodes < 2:
                return {}
            self._orders = [Upload(url, str(folder))]
            self._answers = []

            def answers() -> list[Uploaded]:
                return [answer for answer in self._answers if answer.folder == str(folder)]

            self._changed.wait_for(lambda: len(answers()) >= self._nodes)
            return {name: digests for answer in answers() for name, digests in answer.files.items()}

    def attend(self, monitor: Monitor) -> None:
        with self._changed:
            self._nodes = len(monitor.names)
            monitor.orders += self._orders
            self._orders = []
            self._answers += monitor.uploaded
            monitor.uploaded.clear()
            self._changed.notify()

    def attempt_ended(self) -> None:
        with self._changed:
            self._nodes = 0
            self._orders = []
            self._changed.notify()


class Uploader:
    """A supervisor's side."""

    def __init__(self, node: int, nodes: int, env: Mapping[str, str]) -> None:
        self._node = node
        self._nodes = nodes
        self._env = env
        self.answers: collections.deque[Uploaded] = collections.deque()

    def begin(self, order: Upload) -> None:
        threading.Thread(target=self._send, args=[order], name="resumer-upload", daemon=True).start()

    def _send(self, order: Upload) -> None:
        sent: Digests = {}
        try:
            # The lead meets the same trouble, and reports it.
            with contextlib.suppress(ResumerError, OSError):
                folder = DiskFolder(Path(order.folder))
                manifest = folder.manifest()
                ranks = rankfile.hosted(self._node, self._nodes, manifest.world_size)
                entries = [entry for entry in manifest.files if entry.rank in ranks]
                sent = Chunks(Bucket(order.url, self._env)).send_checked(folder, entries)
        finally:
            self.answers.append(Uploaded(order.folder, sent))
