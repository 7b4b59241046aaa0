"""How much more of a node's memory a job can take before the kernel or the scheduler ends it."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from resumer.checkpoint.memory.held import MOUNT
from resumer.ipc.processes import read_number

_CGROUPS = Path("/sys/fs/cgroup")


def least(job_limit: int | None, ranks: int, held: int) -> tuple[int, str]:
    """Return the free bytes, and what limits them.

    `ranks` and `held` are the node's processes, and its bytes in the tier.
    """
    limits = [(read_number("/proc/meminfo", "MemAvailable:") * 1024, "the node's memory"), *_cgroups()]
    with contextlib.suppress(OSError):
        limits.append((shutil.disk_usage(MOUNT).free, MOUNT))
    if job_limit:
        of_ranks = ranks * read_number("/proc/self/status", "RssAnon:") * 1024
        limits.append((job_limit - held - of_ranks, "the job's memory"))
    return min(limits)


def _cgroups() -> Iterator[tuple[int, str]]:
    """Yield the room in each cgroup of either version. The page cache counts as free: the kernel gives it up first."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        limit, *used = (
            ("memory.limit_in_bytes", "total_rss", "total_shmem")
            if controllers
            else ("memory.max", "anon", "shmem")
        )
        own = _CGROUPS / controllers / path.lstrip("/")
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # There is none, or it is "max".
                taken = sum(read_number(folder / "memory.stat", name) for name in used)
                yield int((folder / limit).read_text()) - taken, "the job's memory limit"
