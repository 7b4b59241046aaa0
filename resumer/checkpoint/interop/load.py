"""A checkpoint's state in one process, with no process group: sharded tensors are joined."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from resumer.checkpoint import check, retention
from resumer.checkpoint.format import manifest, sharded
from resumer.checkpoint.format.columns import OBJECTS, Table
from resumer.checkpoint.format.manifest import DiskFolder, Folder
from resumer.checkpoint.format.trees import Decoder
from resumer.checkpoint.reader import Checkpoint
from resumer.errors import Damaged, InputError
from resumer.rundir.layout import RunDir

LAYOUT = ".layout"
"""Which objects are models, and the names of each optimizer's parameters."""


def find(path: Path, step: int | str | None = None) -> Checkpoint:
    folder = path
    run = RunDir(path)
    if run.exists():
        folder = retention.choose(run, step).path
    elif not os.path.lexists(path / manifest.NAME):
        raise InputError(
            f"{path} is neither a run directory nor a checkpoint: it has no run.json or {manifest.NAME}."
        )
    try:
        checkpoint = Checkpoint(DiskFolder(folder), manifest.read(folder))
        check.check_sizes(folder, checkpoint.manifest.files)
    except Damaged as error:
        raise _explained(DiskFolder(folder), error) from None
    return checkpoint


def read(checkpoint: Checkpoint, rank: int = 0, only: str | None = None) -> dict[str, Any]:
    if not 0 <= rank < checkpoint.manifest.world_size:
        raise InputError(
            f"{checkpoint.folder} has ranks 0 to {checkpoint.manifest.world_size - 1}, not {rank}."
        )
    try:
        index = checkpoint.shared().under(checkpoint.own(rank))
        joiner = Joiner(checkpoint, next(ranks for ranks in stages(checkpoint) if rank in ranks))
        decode = Decoder(checkpoint.on_demand(index), lambda path, *_: joiner.join(path))
        if OBJECTS in index.trees:
            decode.objects = Table(index.trees[OBJECTS], lambda tree: decode(tree, OBJECTS)).values
        wanted = (name for name in index.trees if not name.startswith(".") and only in (None, name))
        return {name: decode(index.trees[name], name) for name in wanted}
    except Damaged as error:
        raise _explained(checkpoint.folder, error) from None


def stages(checkpoint: Checkpoint) -> list[list[int]]:
    """Return the ranks of each stage of a pipeline. Any other run has one stage."""
    ranks = range(checkpoint.manifest.world_size)
    if (internal(checkpoint, LAYOUT) or {}).get("stage") is None:
        return [list(ranks)]
    found: dict[int, list[int]] = {}
    for rank in ranks:
        found.setdefault(internal(checkpoint, LAYOUT, rank)["stage"], []).append(rank)
    return [found[stage] for stage in sorted(found)]


def read_weights(checkpoint: Checkpoint, name: str) -> Any:
    """Return a model's weights from all stages.

    If two stages share a key, each key gets its stage's number in front.
    """
    parts = [read(checkpoint, ranks[0], only=name).get(name) for ranks in stages(checkpoint)]
    if len(parts) == 1 or not all(isinstance(part, dict) for part in parts):
        return parts[0]
    pairs = [(stage, key, value) for stage, part in enumerate(parts) for key, value in (part or {}).items()]
    is_numbered = len({key for _, key, _ in pairs}) < len(pairs)
    return {f"{stage}.{key}" if is_numbered else key: value for stage, key, value in pairs}


def internal(checkpoint: Checkpoint, name: str, rank: int = 0) -> Any:
    """Return one of resumer's own records, or None."""
    index = checkpoint.shared().under(checkpoint.own(rank))
    return Decoder(checkpoint.on_demand(index), lambda *_: None)(index.trees.get(name), name)


def _explained(folder: Folder, error: Damaged) -> Damaged:
    if isinstance(folder, DiskFolder) and not folder.path.exists():
        return Damaged(
            f"{folder} was removed while it was being read, most likely by pruning. Read a newer one."
        )
    return Damaged(f"{folder}: {error}. `resumer checkpoints --check` shows which checkpoints are whole.")


class Joiner:
    """Puts a DTensor together from all ranks' shards, one tensor at a time."""

    def __init__(self, checkpoint: Checkpoint, ranks: Iterable[int] | None = None) -> None:
        self.checkpoint = checkpoint
        self._ranks = list(ranks or range(checkpoint.manifest.world_size))
        self._nodes: dict[int, dict[str, Any]] = {}

    def join(self, path: str) -> torch.Tensor:
        whole = None
        placed = set()
        count = 0
        form = None
        for rank in self._ranks:
            index = self.checkpoint.shared().under(self.checkpoint.own(rank))
            if rank not in self._nodes:
                self._nodes[rank] = {node[0]: node for node in sharded.nodes(list(index.trees.values()))}
            if path not in self._nodes[rank]:
                continue
            _, description, tree = self._nodes[rank][path]
            if description["offset"] is None:
                raise InputError(f"{path} holds partial sums, which have no meaning outside their mesh.")
            form = description.get("form")
            if tuple(description["offset"]) in placed:
                continue
            shard = Decoder(self.checkpoint.on_demand(index), lambda *_: None)(tree, path)
            if whole is None:
                if (
                    math.prod(description["shape"])
                    > self.checkpoint.manifest.size * self.checkpoint.manifest.world_size
                ):
                    raise Damaged(f"{path} claims to be larger than the checkpoint")
                whole = torch.empty(description["shape"], dtype=shard.dtype)
            if shard.numel():
                whole[
                    tuple(slice(o, o + n) for o, n in zip(description["offset"], shard.shape, strict=True))
                ] = shard
                placed.add(tuple(description["offset"]))
                count += shard.numel()
        if whole is None or count != whole.numel():
            raise Damaged(f"the shards of {path} do not add up to the whole tensor")
        return whole if form is None else whole.view(form)
