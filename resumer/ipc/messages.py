"""Messages between the lead and the nodes' supervisors, over the supervisors' stdin and stdout.

srun copies its stdin to every task and merges the tasks' stdout, so this needs no port, no secret and
no polling of the shared file system. srun keeps only short lines whole: longer messages go in parts.
"""

from __future__ import annotations

import json
import os
import re

import msgspec

from resumer.ipc.status_page import Outcome

_PART = 800
_LINE = re.compile(rb"@resumer ([0-9]+) ([+.]) (.*)")


class RankReport(msgspec.Struct, frozen=True):
    """What a supervisor knows of one rank when the attempt ends."""

    rank: int
    node: str
    outcome: Outcome = Outcome.NONE
    status: int | None = None
    """The exit status as torchrun reports it, if the rank was the first on its node to fail."""
    armed: bool = False
    """It had called `resumer.start`."""
    looping: bool = False
    told_to_stop: bool = False
    """It was sent a real signal, having not yet called `resumer.start`."""
    step: int = 0
    error: str | None = None
    failed_at: float | None = None
    out_of_memory: bool = False
    frozen: bool = False
    stack: str | None = None
    collectives: int = 0
    """How many it has entered."""
    timed_out: bool = False
    """The backend gave up waiting for another rank."""


class _Message(msgspec.Struct, frozen=True, tag_field="kind", tag=str.lower):
    """A lead that is running starts the supervisors of a newer release, so names and fields must stay."""


class Hello(_Message, frozen=True):
    """A node is up, and says whether it sees the run directory and where torchrun could listen."""

    name: str
    shared: bool
    host: str = ""
    port: int = 0
    unfit: str | None = None
    """Why it cannot run the ranks."""
    warning: str | None = None


class Exited(_Message, frozen=True):
    """From the shell beside a supervisor: that has failed."""

    status: int
    name: str


class Pulse(_Message, frozen=True):
    """A node's heartbeat. The flags hold for any of its ranks, and the counts are their sums."""

    failed: bool = False
    armed: bool = False
    looping: bool = False
    saving: bool = False
    beats: int = 0
    moves: int = 0
    timed_out: bool = False
    vanished: bool = False
    """A rank died with no word, so the others have nothing to add."""
    saved_before_gap: int = 0
    idle: bool = False
    """The user's own script has started no rank there."""


class Signal(_Message, frozen=True):
    """A node or one of its ranks received a stop signal."""

    signal: int


class Ended(_Message, frozen=True):
    """A node's ranks are gone. `problem` is a fault of the whole node."""

    ranks: list[RankReport]
    problem: str | None
    held_step: int = 0
    """Of the newest checkpoint in the node's memory."""


class WrittenOut(_Message, frozen=True):
    """The answer to `WriteOut`, whether or not that worked."""


class Uploaded(_Message, frozen=True):
    """The answer to `Upload`: the digests of the chunks of each file that was sent."""

    folder: str
    files: dict[str, list[str]]


class Go(_Message, frozen=True):
    """Start torchrun, with this address for the rendezvous."""

    host: str
    port: int


class Stop(_Message, frozen=True):
    """Ask the ranks to save and exit."""

    signal: int


class Kill(_Message, frozen=True):
    stacks: bool
    """Whether to record the ranks' stacks first."""


class WriteOut(_Message, frozen=True):
    """Write the newest checkpoint in memory to the run directory."""


class Upload(_Message, frozen=True):
    """Send this node's share of a checkpoint's files to the mirror."""

    url: str
    folder: str


class Next(_Message, frozen=True):
    """Go on to another attempt, and say `Hello` for it."""

    attempt: str
    nonce: str


class Dismiss(_Message, frozen=True):
    """No attempt follows on these supervisors."""


Report = Hello | Pulse | Signal | Ended | WrittenOut | Uploaded | Exited
"""From a node to the lead."""

Order = Go | Stop | Kill | WriteOut | Upload | Next | Dismiss
"""From the lead to every node."""

Message = Report | Order


def send(descriptor: int, sender: int, message: Message) -> bool:
    """Send a message, and return False if the other end has gone."""
    text = json.dumps(msgspec.to_builtins(message))
    try:
        for start in range(0, len(text), _PART):
            more = "+" if start + _PART < len(text) else "."
            os.write(descriptor, f"@resumer {sender} {more} {text[start : start + _PART]}\n".encode())
    except OSError:
        return False
    return True


class MessageReader:
    """Puts the messages on one pipe together again."""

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
            match = _LINE.search(line)
            if not match:
                os.write(2, line + b"\n" * bool(line))
                continue
            sender = int(match[1])
            if match[3].startswith(b'{"kind": "exited"'):  # Its supervisor may have died in mid-message.
                self._parts.pop(sender, None)
            self._parts[sender] = self._parts.get(sender, b"") + match[3]
            if match[2] == b".":
                messages.append((sender, msgspec.convert(json.loads(self._parts.pop(sender)), Message)))
        return messages
