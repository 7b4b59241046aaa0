"""How many collectives this rank has entered. In a hang, the rank that has entered the fewest is the one awaited.

It changes nothing, but the private names that it reads belong here. It never imports torch: the script does that.
"""

from __future__ import annotations

import json
import sys
from typing import Any

_own = 0


def count_own() -> None:
    """For resumer's own collectives and barriers, which torch does not know of."""
    global _own
    _own += 1


def entered() -> int:
    """Any thread may call it. If torch has moved its names, only resumer's own are counted."""
    c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
    try:
        groups = list(c10d._world.pg_map)
        return _own + (
            _by_flight_recorder() or sum(group._get_sequence_number_for_group() for group in groups)
        )
    except (AttributeError, RuntimeError, TypeError, ValueError, KeyError):
        return _own


def _by_flight_recorder() -> int:
    """NCCL's collectives. Python runs ahead of the GPU, so those that have started are better, where they are timed."""
    dump = getattr(sys.modules["torch"]._C._distributed_c10d, "_dump_nccl_trace_json", None)
    groups = json.loads(dump(False, True)).get("pg_status", {}).values() if dump else ()
    counts = (
        (int(each["last_started_collective"]), int(each["last_enqueued_collective"])) for each in groups
    )
    return sum(started if started > 0 else max(0, enqueued) for started, enqueued in counts)
