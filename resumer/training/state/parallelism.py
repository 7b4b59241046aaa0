"""A rank's place under tensor and pipeline parallelism. Ranks that hold parts of one model work on one batch."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch.distributed as dist

from resumer.cpython import garbage
from resumer.patches.ddp import Wrappers
from resumer.training.state import fsdp


class Parallelism:
    """It looks once, when it is first asked."""

    def __init__(self, rank: int, size: int, wrappers: Wrappers) -> None:
        self._rank = rank
        self._size = size
        self._wrappers = wrappers

    @functools.cached_property
    def _stages(self) -> list[Any]:
        return stages()

    @property
    def stage(self) -> int | None:
        """This rank's place in its pipeline, if it is in one."""
        return self._stages[0].group_rank if self._stages else None

    @functools.cached_property
    def replica(self) -> int | None:
        """The same on the ranks that hold the parts of one model. None without such parallelism."""
        meshes = []
        if self._size > 1 and "torch.distributed.tensor.parallel" in sys.modules:
            tensors = _instances("torch.distributed.tensor", "DTensor")
            meshes = [_ranks(mesh) for mesh in {each.device_mesh for each in tensors}]
        pipelines = [dist.get_process_group_ranks(each.group or dist.group.WORLD) for each in self._stages]
        if not meshes and not pipelines:
            return None
        sharded = map(fsdp.mesh_of, _instances("torch.distributed.fsdp", "FSDPModule"))
        replicas = [_ranks(mesh) for mesh in sharded if mesh is not None]
        replicas += [dist.get_process_group_ranks(each.process_group) for each in self._wrappers]
        if replicas:
            widest = max(replicas, key=len)
            is_split = pipelines or any(set(each) - set(widest) for each in meshes)
            return widest.index(self._rank) if is_split else None
        parts = [max(each, key=len) for each in (meshes, pipelines) if each]
        is_one_replica = len(parts) == 2 and len(parts[0]) * len(parts[1]) == self._size
        return 0 if is_one_replica else min(parts[0])


def stages() -> list[Any]:
    return _instances("torch.distributed.pipelining.stage", "_PipelineStageBase")


def _instances(module: str, name: str) -> list[Any]:
    return garbage.instances(getattr(sys.modules[module], name)) if module in sys.modules else []


def _ranks(mesh: Any) -> list[int]:
    ranks: list[int] = mesh.mesh.flatten().tolist()
    return ranks
