"""How the ranks of an attempt ended."""

from __future__ import annotations

from dataclasses import dataclass

from resumer.rundir.enums import Text

NEVER_RESTORED = (
    "the script ended without reaching the loop in which its checkpoint was saved, so nothing was restored "
    "and the run is not complete.\nLet a resumed script reach that loop, or pass --fresh to start a new run."
)
NEVER_IN_A_LOOP = (
    "the script ended without training in a loop or trainer that port holds, so nothing was saved.\n"
    "If it trains with no optimizer's step and no backward pass of torch's, name its loops, as in "
    "`port: [train.py:31]`. If they are named, see that it comes to them."
)


class EndingKind(Text):
    FINISHED = "finished"
    STOPPED = "stopped"
    CRASHED = "crashed"
    HUNG = "hung"
    REFUSED = "refused"
    LOST = "lost"
    """A node stopped answering."""
    BAD_NODE = "bad_node"
    """A node cannot start its ranks, as when a GPU is missing."""
    DAMAGED = "damaged"
    """The checkpoint turned out to be damaged while it was being restored."""
    DIVERGED = "diverged"
    """The next attempt replays the steps since the checkpoint. The ranks bound how often."""
    DIVERGED_AGAIN = "diverged_again"
    NOT_DETERMINISTIC = "not_deterministic"
    """An operation has no deterministic kernel, and the script had not asked for those."""
    LOOKED = "looked"
    """`port` has found the loops, and the next attempt holds them. `Ending.error` has their record."""


@dataclass(frozen=True)
class Ending:
    kind: EndingKind
    error: str | None = None
    rank: int | None = None
    node: str | None = None
    """The node to suspect. None when the same fault showed on others too."""
