"""Count the collectives that this rank has entered. In a hang, the rank with the fewest is the one awaited.

It changes nothing, but the private names that it reads belong here. It never imports torch: the script does that.
"""

from __future__ import annotations

import json
import sys
from typing import Any

_own = 0


def count_own() -> None:
    """Count one of resumer's own collectives and barriers, which torch does not know of."""
    global _own
    _own += 1


def entered() -> int:
    """Return the count. Any thread may call it.

    If torch has moved its names or changed their signatures, only resumer's own collectives are counted.
    """
    c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
    try:
        groups = list(c10d._world.pg_map)
        return _own + (
            _by_flight_recorder() or sum(group._get_sequence_number_for_group() for group in groups)
        )
    except (AttributeError, RuntimeError, TypeError, ValueError, KeyError):
        return _own


def _by_flight_recorder() -> int:
    """Count NCCL's collectives.

    Python runs ahead of the GPU, so those that have started are the better count, where they are timed.
    """
    dump = getattr(sys.modules["torch"]._C._distributed_c10d, "_dump_nccl_trace_json", None)
    if not dump:
        return 0
    count = 0
    for group in json.loads(dump(False, True)).get("pg_status", {}).values():
        started = int(group["last_started_collective"])
        enqueued = int(group["last_enqueued_collective"])
        count += started if started > 0 else max(0, enqueued)
    return count
