"""Notice that a rank runs an installed copy of the code that `port` has edited, which would save nothing."""

from __future__ import annotations

import functools
import linecache
import os
from pathlib import Path
from types import CodeType, FrameType

from resumer.attempts.ending import USE_THE_EDITED_COPY
from resumer.ipc.status_page import Outcome, RankStatus

_EDIT = "resumer.ported."


def refuse(frame: FrameType | None, snapshot: Path, page: RankStatus) -> None:
    """End the process if this frame, or a caller of it, runs such a copy. Any thread may call it."""
    while frame:
        if _lacks_the_edit(frame.f_code, str(frame.f_globals.get("__name__")), snapshot):
            page.fail(
                Outcome.REFUSED,
                f"the script runs {frame.f_code.co_filename}, and not the copy of that file that port has "
                f"edited, so nothing would be saved.\n{USE_THE_EDITED_COPY}",
            )
            os._exit(1)
        frame = frame.f_back


@functools.cache
def _lacks_the_edit(code: CodeType, module: str, snapshot: Path) -> bool:
    """Compare the code's lines with those of the same module in the snapshot. The edit keeps line numbers."""
    stem = module.replace(".", "/")
    for copy in (f"{snapshot}/{stem}.py", f"{snapshot}/src/{stem}.py"):
        if _has_edit(copy, code) and not _has_edit(code.co_filename, code):
            head = linecache.getline(code.co_filename, code.co_firstlineno).rstrip()
            return bool(head) and linecache.getline(copy, code.co_firstlineno).startswith(head)
    return False


def _has_edit(path: str, code: CodeType) -> bool:
    numbers = {number for _, _, number in code.co_lines()}
    return any(_EDIT in line and number in numbers for number, line in enumerate(linecache.getlines(path), 1))
