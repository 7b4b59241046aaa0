"""Keep gloo's threads from aborting a rank that has ended well.

After a collective has returned, the thread that ran it frees its tensors, and needs the GIL for that. If it still
waits for the GIL when Python shuts down, the process dies with "terminate called without an active exception".
Closing the groups would join those threads, but it would also wait for any collective that a peer never enters.
"""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

PATIENCE_SECONDS = 5.0


def wait_until_idle() -> None:
    """Call at exit. Reading a file lets go of the GIL, so a thread that waits for it shows as running."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while any(map(_is_busy, Path("/proc/self/task").glob("*/stat"))) and time.monotonic() < deadline:
        time.sleep(0.001)


def _is_busy(stat: Path) -> bool:
    with contextlib.suppress(OSError):  # The thread has ended.
        return b"(pt_gloo_runloop) R" in stat.read_bytes()
    return False
