"""Stand in for the records that an older checkpoint lacks, or keeps in another place."""

from __future__ import annotations

from typing import Any

from resumer.checkpoint.format.manifest import Manifest
from resumer.snapshot.outside import Switches
from resumer.training.base.component import SavedState
from resumer.training.base.position import POSITION, Level, LoopHistory, LoopPosition, Site
from resumer.training.state.waypoints import Moment, Point

OLDER_WAYS = {
    "reduction": "backend",
    "keep_streaming": False,
    "lend_devices": False,
    "share_streams": False,
    "inner_sampler_epoch": False,
}
"""How a run behaves that began before one of these was recorded. They decide the bits, so a run keeps its own."""
_SWITCHES = {
    "matmul": "cuda.matmul.fp32_precision",
    "conv": "cudnn.conv.fp32_precision",
    "fp16": "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "bf16": "cuda.matmul.allow_bf16_reduced_precision_reduction",
}


def started_with(manifest: Manifest) -> dict[str, Any]:
    """Return what the checkpoint's run was started with, including what its release did not record yet."""
    if manifest.started_with.get("imported"):
        return manifest.started_with
    return {**OLDER_WAYS, "reseed": True, **manifest.started_with}


def platform(manifest: Manifest) -> dict[str, list[tuple[str, int]]]:
    """Return the checkpoint's platform. An earlier release has kept all of a GPU's switches in one text."""
    facts = dict(manifest.platform)
    for text, ranks in facts.pop("precision switches", ()):
        values = dict(word.split("=") for word in text.split())
        for word, switch in _SWITCHES.items():
            facts.setdefault(f"switch {switch}", []).append((values.get(word, ""), ranks))
    return facts


def restore_switches(saved: SavedState) -> None:
    """Restore the turned switches, which the first checkpoints of format 3 keep outside the table of objects."""
    for name, value in (saved.get(".switches") or {}).items():
        Switches().assign(name, value)


def position_in(saved: SavedState) -> LoopPosition | None:
    """Return where a checkpoint was saved, or None for an import. Formats 1 to 3 have at most an epoch and a pass."""
    if saved.has(POSITION):
        return LoopPosition.from_saved(saved.get(POSITION))
    loop = saved.get(".loop")
    if not loop:
        return None
    added = saved.get(".loops") or {"history": [], "counters": None}  # Format 1 lacks it.
    levels = []
    if loop["epoch"] is not None:
        levels.append(Level("epochs", loop["epoch"], loop["part"]))
    if loop["turn"] is not None:
        levels.append(Level("pass", loop["turn"], number=loop["passes"], counters=added["counters"]))
    history = LoopHistory([(Site(**site), first, last) for site, first, last in added["history"]])
    step = saved.manifest.step
    return LoopPosition(step, loop["loop"], levels, loop["passes"], loop["finished"], history=history)


def lacks_inner_names(saved: SavedState) -> bool:
    """Return whether its release named no models at the start of an inner loop. Its proof knows no such names."""
    return not saved.has(POSITION)


def waypoint_table(saved: SavedState, moment: Moment) -> str:
    """Return the name of a waypoint's table. Format 3 has one for the epoch, and one for the pass."""
    if saved.has(".loop"):
        return {Point.ITERATION: ".epoch", Point.START: ".pass"}.get(moment.point, moment.table)
    return moment.table


def counters(starts: list[int], iterations_done: int) -> list[int]:
    """Return what each `enumerate` around a resumed pass began with, of which format 1 has no record.

    There, a start above 1 is one that the script has moved by itself.
    """
    return [start - iterations_done if start > 1 else start for start in starts]
