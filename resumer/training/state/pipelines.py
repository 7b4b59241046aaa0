"""Undo the trial pass by which a pipeline's stage finds its shapes: it runs in the first step of each attempt."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from resumer.patches import base
from resumer.training.base.observer import Observer
from resumer.training.state import parallelism, randomness
from resumer.training.state.registry import Registry

_TRIAL = "_prepare_forward_infra"


class TrialPasses(Observer):
    """Makes the stages' trial passes leave no trace in the buffers and the random generators."""

    def __init__(self, tracked: Registry) -> None:
        self._tracked = tracked

    def loop_entered(self) -> None:
        for stage in parallelism.stages():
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
