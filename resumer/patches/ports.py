"""Note the ports that the system gives this process. Another attempt gets others, and that is no change."""

from __future__ import annotations

import os
import socket
from typing import Any

_given: set[int] = set()


def install() -> None:
    """Watch `getsockname`, by which a script finds a free port."""
    plain = socket.socket.getsockname

    def getsockname(self: socket.socket) -> Any:
        address = plain(self)
        if self.family in (socket.AF_INET, socket.AF_INET6):
            _given.add(address[1])
        return address

    socket.socket.getsockname = getsockname  # type: ignore[method-assign, assignment]


def of_this_attempt() -> set[int]:
    """Return those ports, and the one at which the ranks meet."""
    meeting = os.environ.get("MASTER_PORT", "")
    return _given | {int(meeting)} if meeting.isdigit() else set(_given)
