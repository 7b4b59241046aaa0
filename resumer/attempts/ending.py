"""How the ranks of an attempt ended."""

from __future__ import annotations

from dataclasses import dataclass

from resumer.rundir.enums import Text

NEVER_RESTORED = (
    "the script ended without reaching the loop in which its checkpoint was saved, so nothing was restored "
    "and the run is not complete.\nLet a resumed script reach that loop, or pass --fresh to start a new run."
)
USE_THE_EDITED_COPY = (
    "If the project is also installed, install it with `pip install -e`, "
    "or put its source folder on PYTHONPATH."
)
NEVER_IN_A_LOOP = (
    "the script ended without reaching a loop or trainer that port has edited, so nothing was saved.\n"
    f"{USE_THE_EDITED_COPY} Otherwise see what `resumer port JOB` edits, and name the loop that trains, "
    "as in `port: [train.py:LINE]`."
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


@dataclass(frozen=True)
class Ending:
    kind: EndingKind
    error: str | None = None
    rank: int | None = None
    node: str | None = None
    """The node to suspect. None when the same fault showed on others too."""
