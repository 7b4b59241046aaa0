"""Support tensor and pipeline parallelism. Ranks that hold parts of one model work on one batch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from resumer.cpython import garbage
from resumer.patches import base
from resumer.patches.ddp import Wrappers
from resumer.training.base.observer import Observer
from resumer.training.state import fsdp, randomness
from resumer.training.state.registry import Registry


class Parallelism:
    """This rank's place among those that share a model. It looks once, when it is first asked."""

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
        """A number that the ranks which hold the parts of one model share. None without such parallelism."""
        meshes = []
        if self._size > 1 and "torch.distributed.tensor.parallel" in sys.modules:
            tensors = _instances("torch.distributed.tensor", "DTensor")
            distinct = {tensor.device_mesh for tensor in tensors}
            meshes = [_ranks(mesh) for mesh in distinct]
        pipelines = [dist.get_process_group_ranks(stage.group or dist.group.WORLD) for stage in self._stages]
        if not meshes and not pipelines:
            return None
        sharded = map(fsdp.mesh_of, _instances("torch.distributed.fsdp", "FSDPModule"))
        replicas = [_ranks(mesh) for mesh in sharded if mesh is not None]
        replicas += [dist.get_process_group_ranks(ddp.process_group) for ddp in self._wrappers]
        if replicas:
            widest = max(replicas, key=len)
            is_split = pipelines or any(set(ranks) - set(widest) for ranks in meshes)
            return widest.index(self._rank) if is_split else None
        parts = [max(groups, key=len) for groups in (meshes, pipelines) if groups]
        is_one_replica = len(parts) == 2 and len(parts[0]) * len(parts[1]) == self._size
        return 0 if is_one_replica else min(parts[0])


def stages() -> list[Any]:
    """Return all pipeline stages in this process."""
    return _instances("torch.distributed.pipelining.stage", "_PipelineStageBase")


def _instances(module: str, name: str) -> list[Any]:
    return garbage.instances(getattr(sys.modules[module], name)) if module in sys.modules else []


def _ranks(mesh: Any) -> list[int]:
    return list(mesh.mesh.flatten().tolist())


_TRIAL = "_prepare_forward_infra"


class TrialPasses(Observer):
    """Undoes the trial pass by which a stage finds its shapes, which runs in the first step of each attempt.

    That pass then leaves no trace in the buffers and the random generators.
    """

    def __init__(self, tracked: Registry) -> None:
        self._tracked = tracked

    def loop_entered(self) -> None:
        for stage in stages():
            base.require(stage, _TRIAL)
            if _TRIAL not in vars(stage):
                setattr(stage, _TRIAL, functools.partial(self._without_trace, stage, getattr(stage, _TRIAL)))

    def _without_trace(self, stage: Any, trial: Callable[..., Any], *args: Any, **options: Any) -> Any:
        buffers = [(buffer, buffer.clone()) for buffer in stage.submod.buffers()]
        with randomness.preserved(self._tracked.process_generators):
            result = trial(*args, **options)
        for live, before in buffers:
            live.data.copy_(before)  # The trial's backward pass must not see a change.
        return result
