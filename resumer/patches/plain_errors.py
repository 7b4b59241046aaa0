"""Print resumer's own errors as a message, without a traceback, in a rank that has no supervisor."""

from __future__ import annotations

import sys
from types import TracebackType

from resumer.errors import ResumerError, explained
from resumer.patches import base


def install() -> base.Undo:
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        known = explained(error)
        if isinstance(known, ResumerError):
            print(f"error: {known}", file=sys.stderr)
        else:
            previous(kind, error, frames)

    return base.replace(sys, "excepthook", hook)
