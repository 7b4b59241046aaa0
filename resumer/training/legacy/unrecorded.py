"""Stand in for the records that an older checkpoint lacks, or keeps in another place."""

from __future__ import annotations

from typing import Any

from resumer.checkpoint.format.manifest import Manifest
from resumer.snapshot.switches import Switches
from resumer.training.base.saved import SavedState

OLDER_WAYS = {
    "reduction": "backend",
    "keep_streaming": False,
    "lend_devices": False,
    "share_streams": False,
    "inner_sampler_epoch": False,
}
"""How a run behaves that began before one of these was recorded. They decide the bits, so a run keeps its own."""


def started_with(manifest: Manifest) -> dict[str, Any]:
    """Return what the checkpoint's run was started with, including what its release did not record yet."""
    if manifest.started_with.get("imported"):
        return manifest.started_with
    return {**OLDER_WAYS, "reseed": True, **manifest.started_with}


def restore_switches(saved: SavedState) -> None:
    """Restore the turned switches, which the first checkpoints of format 3 keep outside the table of objects."""
    for name, value in (saved.get(".switches") or {}).items():
        Switches().assign(name, value)


def counters(starts: list[int], iterations_done: int) -> list[int]:
    """Return what each `enumerate` around a resumed pass began with, of which format 1 has no record.

    There, a start above 1 is one that the script has moved by itself.
    """
    return [start - iterations_done if start > 1 else start for start in starts]
