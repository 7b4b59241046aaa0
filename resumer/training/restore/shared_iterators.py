"""Follow an iterator that both a loop and one of the script's variables hold.

A restore cannot move a built-in iterator, such as that of a list, so it gives the variable a new one. The loop has to
go on with that one too, or a later loop over the variable would get the same items again.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from resumer.snapshot import kinds
from resumer.snapshot.kinds import Kind
from resumer.snapshot.reader import parts_of
from resumer.training.state.changes import Changes


class Holder(NamedTuple):
    """The path to an object or a scope, and the step from there to the iterator."""

    path: tuple[str, ...]
    step: str

    def now(self, changes: Changes, old: Iterator[Any]) -> Iterator[Any]:
        """Return the iterator that a restore has put there, or else the old one."""
        with changes.at_boundary() as boundary:
            node = boundary.find(self.path)
            new = parts_of(node.get() if node else changes.placed().get(self.path)).get(self.step)
        return new if isinstance(new, type(old)) else old


def holder_of(changes: Changes, iterator: object) -> Holder | None:
    """Return where the script keeps an iterator that a restore is going to replace, if it does."""
    if not isinstance(iterator, Iterator) or kinds.of(iterator).kind is not Kind.NATIVE:
        return None
    with changes.at_boundary() as boundary:
        nodes = (node for node in (*boundary.inner.values(), *boundary.nodes) if node.kind is Kind.OBJECT)
        owners = {tuple(node.path): node.get() for node in nodes if node.bulk is None}
        for path, owner in (owners | changes.placed()).items():
            for step, part in parts_of(owner).items():
                if part is iterator:
                    return Holder(path, step)
    return None
