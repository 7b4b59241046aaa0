"""Messages between the lead and the nodes' supervisors, over the supervisors' stdin and stdout.

srun copies its stdin to every task and merges the tasks' stdout, so this needs no port, no secret and
no polling of the shared file system. srun keeps only short lines whole: longer messages go in parts.
"""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass
from typing import Any

_PART = 800
_LINE = re.compile(rb"@resumer ([0-9]+) ([+.]) (.*)")

Message = dict[str, Any]


@dataclass(frozen=True)
class RankReport:
    """What a supervisor knows of one rank when the attempt ends."""

    rank: int
    node: str
    outcome: int = 0
    status: int | None = None
    """torchrun's word on how the process ended, if it was the first on its node to fail."""
    armed: bool = False
    looping: bool = False
    told_to_stop: bool = False
    """It was sent a real signal, having not yet called `resumer.start`."""
    step: int = 0
    error: str | None = None
    failed_at: float | None = None
    out_of_memory: bool = False
    frozen: bool = False
    stack: str | None = None


def send(descriptor: int, sender: int, message: Message) -> bool:
    """False if the other end has gone."""
    text = json.dumps(message, default=vars)
    try:
        for start in range(0, len(text), _PART):
            more = "+" if start + _PART < len(text) else "."
            os.write(descriptor, f"@resumer {sender} {more} {text[start : start + _PART]}\n".encode())
    except OSError:
        return False
    return True


class Reader:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.closed = False
        self._rest = b""
        self._parts: dict[int, bytes] = {}

    def fileno(self) -> int:
        return self.descriptor

    def read(self) -> list[tuple[int, Message]]:
        """Call when the descriptor is readable. Other lines, such as a task prolog's, go to the log."""
        data = os.read(self.descriptor, 65536)
        self.closed = not data
        *lines, self._rest = (self._rest + data).split(b"\n")
        messages = []
        for line in lines:
            if not (match := _LINE.search(line)):
                os.write(2, line + b"\n")
                continue
            sender = int(match[1])
            self._parts[sender] = self._parts.get(sender, b"") + match[3]
            if match[2] == b".":
                messages.append((sender, json.loads(self._parts.pop(sender))))
        return messages
