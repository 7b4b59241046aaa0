"""Where a run is in the script's loops, and which loops it has been through."""

from __future__ import annotations

import linecache
from dataclasses import asdict, dataclass, field
from typing import Any

import xxhash

from resumer.cpython import frames

POSITION = ".position"


@dataclass(frozen=True)
class Site:
    """The place in the script where a loop is made."""

    kind: str
    """epochs, items, steps, batches, or a framework's name."""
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
class Level:
    """Where the script is in one of its nested loops."""

    kind: str
    """A loop of "epochs" counts, and one of "items" iterates: both are made to hold others. Any other is a "pass"."""
    index: int = 0
    """The number of the iteration from 0, or the epoch itself."""
    inner_loops: int = 0
    """How many loops directly inside this iteration have ended."""
    number: int = 0
    """How many passes the run had begun, this one included."""
    counters: list[int] | None = None
    """The start of each `enumerate` around the loop, if that is known."""
    numbers: list[int] | None = None
    """The start, stop and step of a loop that counts."""
    item: int | None = None
    """A digest of this iteration's item, if a generator has given it."""


@dataclass(frozen=True)
class Leaving:
    """How a `break` has finished an outermost loop, if its condition can be asked again. See `loop/breaks.py`."""

    number: int
    """Which of the loop's `break` statements it was."""
    is_between_iterations: bool


@dataclass
class LoopPosition:
    """The point between two iterations that a checkpoint stands for."""

    step: int = 0
    """The number of finished iterations that held no other loop, over all loops and attempts."""
    loop: int = -1
    """Which of the script's outermost loops this is, in the order that it enters them."""
    levels: list[Level] = field(default_factory=list)
    """One for each loop around the point, outermost first."""
    passes: int = 0
    finished: bool = False
    """The loop is over. One that has merely reached its count is not: it can be given a higher one."""
    left: Leaving | None = None
    history: LoopHistory = field(default_factory=LoopHistory)

    @property
    def epoch(self) -> int | None:
        """The epoch of the innermost loop over epochs, if there is one."""
        return next((level.index for level in reversed(self.levels) if level.kind == "epochs"), None)

    @property
    def iteration(self) -> int | None:
        """The iteration within the pass. None between two passes."""
        if self.finished or not self.levels or self.levels[-1].kind == "epochs":
            return None
        return self.levels[-1].index

    def __str__(self) -> str:
        """Describe the loop that it is in, as in "loop 2 of epoch 0"."""
        names = {"epochs": "epoch", "items": "iteration", "pass": "iteration"}
        around = (
            f"loop {one.inner_loops + 1} of {names[one.kind]} {one.index}" for one in self.levels[-2::-1]
        )
        return " of ".join(around) or "an outermost loop"

    def to_saved(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> LoopPosition:
        levels = [Level(**level) for level in saved["levels"]]
        sites = [(Site(**site), first, last) for site, first, last in saved["history"]["sites"]]
        left = saved["left"] and Leaving(**saved["left"])
        return cls(**{**saved, "levels": levels, "left": left, "history": LoopHistory(sites)})
