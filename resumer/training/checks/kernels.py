"""Decide whether a run has deterministic kernels, and report any kernel that does not repeat its results."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Mapping
from typing import Any

import torch

from resumer.device import cuda
from resumer.ipc.status_page import Outcome, Slot
from resumer.log import log
from resumer.patches.determinism import Kernels, intercept_flash_attention
from resumer.rundir.findings import Found
from resumer.training.base.observer import Observer
from resumer.training.records.reporter import Reporter


def asked_for(deterministic: bool | None) -> bool | None:
    """Return the argument of `resumer.start`, or True if the script has turned on strict determinism by itself."""
    if deterministic is None and torch.are_deterministic_algorithms_enabled():
        return None if torch.is_deterministic_algorithms_warn_only_enabled() else True
    return deterministic


def choose(wanted: bool | None, earlier: Mapping[str, Any], *, can_be_strict: bool) -> dict[str, bool]:
    """Return the entries for the manifest's `started_with`. `earlier` is that of the checkpoint, if there is one.

    If a kernel refuses to be deterministic, the supervisor starts the ranks again with `can_be_strict` off, which
    is recorded as `warn_only`. In a new run only flash-attn can refuse, and in an older one any operation.
    """
    if wanted is not None:
        return {"deterministic": wanted, "warn_only": False}
    deterministic = bool(earlier.get("deterministic", True))
    return {"deterministic": deterministic, "warn_only": bool(earlier.get("warn_only")) or not can_be_strict}


class Determinism(Observer):
    """Turns on deterministic kernels, if the run has them.

    By default an operation that has none runs and is named, so the script meets no error.
    """

    def __init__(
        self,
        chosen: Mapping[str, Any],
        reporter: Reporter,
        patches: contextlib.ExitStack,
        *,
        by_default: bool,
        begins_strict: bool,
    ) -> None:
        self._reporter = reporter
        self.kernels: Kernels | None = None
        if not chosen["deterministic"]:
            return
        is_relaxed = chosen["warn_only"]
        is_lenient = by_default and not begins_strict
        if is_lenient and is_relaxed:
            reporter.found(
                Found.NOT_REPEATABLE,
                "FlashAttention refused to be deterministic, so this run has no deterministic kernels. "
                "Use torch's own attention to get an exact run.",
            )
            return
        if is_lenient:
            patches.callback(intercept_flash_attention(self._start_again))
        self.kernels = Kernels(self._alerted, warn_only=is_lenient or is_relaxed, strict_attention=is_lenient)
        patches.callback(self.kernels.install())
        reporter.page[Slot.MAY_RELAX] = int(by_default and begins_strict and not is_relaxed)

    def loop_entered(self) -> None:
        if self.kernels and self.kernels.settle():
            self._reporter.tell(
                "cudnn.benchmark is off again, and deterministic kernels are on. "
                "To keep the script's own switches, pass deterministic=False to resumer.start."
            )
        strict = torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark
        if cuda.in_use() and not strict:
            self._reporter.found(
                Found.NOT_REPEATABLE,
                "a resume restores all state, but the GPU's kernels do not repeat their results. "
                "Start runs with deterministic kernels, which is the default.",
            )

    def _alerted(self, operation: str) -> None:
        advice = "Replace it to get an exact run."
        if "cuDNN Attention" in operation:
            advice = "Allow SDPBackend.MATH as well, or leave cuDNN out, to get an exact run."
        elif "Attention" in operation:
            advice = "If no other operation is named, pass deterministic=True to resumer.start."
        self._reporter.found(
            Found.NOT_REPEATABLE, f"{operation} ran with a kernel that is not deterministic. {advice}"
        )

    def _start_again(self, refusal: Exception) -> None:
        """End the process. The script might take an exception for a bad batch, and skip every one."""
        page = self._reporter.page
        remedy = "The run goes on without one." if page.path else "Pass deterministic=False to resumer.start."
        text = f"FlashAttention has no deterministic kernel here ({refusal}). {remedy}"
        try:
            log.error(text)
            page.fail(Outcome.NOT_DETERMINISTIC, text)
            sys.stdout.flush()
        finally:
            os._exit(1)
