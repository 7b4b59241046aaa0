"""Compare a description from a save with one made after the restore, and say what to do about each difference.

A checkpoint's manifest holds the digests: all of rank 0's, and those in which each other rank differs from it.
"""

from __future__ import annotations

import base64
import re
from array import array
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from resumer.exactness.describe import FLAGS, MAYBE_CLOCK, WALL_CLOCK, Description, Entry, where_defined

Digests = dict[int, int]

VERSION = 1
"""Raise it when a value's digest changes. Descriptions of two versions are not compared."""


@dataclass(frozen=True)
class Finding:
    """Something of the script's that a resume does not bring back."""

    name: str
    where: str
    fix: str

    def sentence(self, what: str) -> str:
        otherwise = f'run.ignore("{self.name}") if training does not depend on it'
        return f"{self.name} ({self.where}) {what}. {self.fix}, or {otherwise}."


def digests_of(description: Description) -> Digests:
    return {key: entry.digest for key, entry in description.entries.items()}


def pack(digests: Mapping[int, int]) -> str:
    return base64.b64encode(array("Q", [*digests, *digests.values()])).decode()


def unpack(text: str) -> Digests:
    numbers = array("Q", base64.b64decode(text))
    return dict(zip(numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :], strict=True))


def differing(then: Mapping[int, int], now: Description) -> dict[int, Entry]:
    """Only names that both have are compared. What is missing from one shows in the object that holds it."""
    found = {}
    for key, entry in now.entries.items():
        old, new = then.get(key, entry.digest), entry.digest
        clocks = old & FLAGS == WALL_CLOCK or (old & FLAGS == new & FLAGS == MAYBE_CLOCK)
        # An object's second name has its first name's key for a digest, and that name may be in one description only.
        other_name = (old in then and old not in now.entries) or (new in now.entries and new not in then)
        never_read = entry.kind == "unbound" and not entry.root.surely_read
        if old & ~FLAGS != new & ~FLAGS and not (clocks or other_name or never_read):
            found[key] = entry
    return found


def is_ignored(name: str, ignored: Iterable[str]) -> bool:
    """`cache`, `model.cache` and `model` all cover `model.cache[0]`."""
    return any(re.search(rf"(^|\.){re.escape(each)}($|[.\[ ])", name) for each in ignored)


def findings(
    entries: Mapping[int, Entry],
    ignored: Collection[str],
    fixed: Collection[int] = (),
    advice: str | None = None,
) -> list[Finding]:
    """`fixed` has the keys that did not change during training. `advice` replaces that for an object's attributes."""
    names = [entry.name for entry in entries.values()]
    found: dict[str, Finding] = {}
    for key, entry in entries.items():
        inside = (f"{entry.name}.", f"{entry.name}[")
        # An object differs because an attribute of it does, and that is the better name.
        if is_ignored(entry.name, ignored) or (
            entry.kind != "iterator" and any(name.startswith(inside) for name in names[:200])
        ):
            continue
        name = entry.name.partition("[")[0]
        fix = (
            _SET_UP
            if key in fixed
            else fix_for(
                name, entry.kind, entry.root.code and entry.root.code.co_name, entry.defined and advice
            )
        )
        found.setdefault(name, Finding(name, where_defined(entry), fix))
    return list(found.values())


_SET_UP = (
    "It did not change during training, so the script's set-up gives another value in each attempt. Seed or sort "
    "what it is made from (a set's order needs PYTHONHASHSEED under plain python)"
)


def fix_for(name: str, kind: str, function: str | None, advice: str | None = None) -> str:
    """The line to add."""
    if kind == "iterator":
        return f"Make it with `{name} = run.stream(loader)`"
    if advice:
        return advice
    if kind == "stateful":
        return f"Add run.track({name.rpartition('.')[2]}={name}) wherever it is made"
    return f'Add run.track_variables("{name}") before the loop{f" in {function}()" if function else ""}'
