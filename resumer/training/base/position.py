"""Where a run is in the script's loops, and which loops it has been through."""

from __future__ import annotations

import linecache
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import xxhash

from resumer.cpython import frames

# The name of each field of LoopPosition in a checkpoint, which never changes.
_STORED_AS = {
    "loop": "loop",
    "epoch": "epoch",
    "pass_in_epoch": "part",
    "iteration": "turn",
    "passes": "passes",
    "finished": "finished",
}


@dataclass(frozen=True)
class Site:
    """The place in the script where an outermost loop is made."""

    kind: str
    """epochs, steps, batches, or a framework's name."""
    text: int = 0
    """A digest of the line. It outlasts edits elsewhere in the file."""
    calls: list[str] = field(default_factory=list)
    """File and line of each of the script's frames, innermost first."""

    @classmethod
    def here(cls, kind: str) -> Site:
        """Return the site of the script's line that is running now."""
        places = [(frame.f_code.co_filename, frame.f_lineno) for frame in frames.script_frames()]
        line = linecache.getline(*places[0]).strip() if places else ""
        digest = xxhash.xxh3_64_intdigest(line.encode(errors="replace"))
        return cls(kind, digest, [frames.where(*place) for place in places])

    def __str__(self) -> str:
        return f"the loop at {self.calls[0]}" if self.calls else "a loop"

    def likeness(self, other: Site) -> tuple[bool, bool, bool, bool]:
        """Return what two sites share, weightiest first: the line's text, all calls, the innermost call, the kind."""
        if self.kind != other.kind:
            return False, False, False, False
        return self.text == other.text, self.calls == other.calls, self.calls[:1] == other.calls[:1], True


@dataclass
class LoopHistory:
    """The outermost loops that the run has entered. A resumed script may leave some of them out."""

    sites: list[tuple[Site, int, int]] = field(default_factory=list)
    """Each site, with the first and last number of the loops that it made in a row."""

    def add(self, site: Site, number: int) -> bool:
        """Record a loop, and return whether the one before was made at the same site."""
        repeated = bool(self.sites) and self.sites[-1][0] == site
        first = self.sites.pop()[1] if repeated else number
        self.sites.append((site, first, number))
        return repeated

    def find(self, site: Site, after: int) -> tuple[int, bool]:
        """Return the number that this loop had in the earlier attempt, and whether that is more than a guess.

        Only the loops that came after number `after` are candidates.
        """
        candidates = [
            (site.likeness(known), max(first, after + 1)) for known, first, last in self.sites if last > after
        ]
        if not candidates or self.sites[0][1] > after + 1:  # Format 1 has no history.
            return after + 1, True
        (*same_place, same_kind), number = max(candidates, key=lambda candidate: candidate[0])
        return number, any(same_place) or (same_kind and len(candidates) == 1)


@dataclass
class LoopPosition:
    """The point between two iterations that a checkpoint stands for."""

    step: int = 0
    """The number of finished iterations, over all loops and attempts."""
    loop: int = -1
    """Which of the script's outermost loops this is, in the order that it enters them."""
    epoch: int | None = None
    pass_in_epoch: int = 0
    iteration: int | None = None
    """The iteration within the pass. None between two passes."""
    passes: int = 0
    finished: bool = False
    """The loop is over for good. One that has merely reached its count can be given a higher one."""
    history: LoopHistory = field(default_factory=LoopHistory)
    counters: list[int] | None = None
    """The start of each `enumerate` around the current pass, if that is known."""

    def copy(self) -> LoopPosition:
        return replace(self, history=LoopHistory(list(self.history.sites)))

    def to_saved(self) -> dict[str, Any]:
        """Return the two records of a checkpoint: ".loop" is what format 1 has, and ".loops" was added since."""
        history = [[asdict(site), first, last] for site, first, last in self.history.sites]
        return {
            ".loop": {stored: getattr(self, name) for name, stored in _STORED_AS.items()},
            ".loops": {"history": history, "counters": self.counters},
        }

    @classmethod
    def from_saved(cls, step: int, get: Callable[[str], Any]) -> LoopPosition | None:
        """Build a position from the records that `get` reads by name. Return None if there are none."""
        loop = get(".loop")
        if not loop:
            return None
        position = cls(step, **{name: loop[stored] for name, stored in _STORED_AS.items()})
        added = get(".loops")
        if added:
            position.history.sites = [(Site(**site), first, last) for site, first, last in added["history"]]
            position.counters = added["counters"]
        return position
