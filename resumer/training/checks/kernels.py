"""Whether a run has deterministic kernels, and what its verdict says if they do not repeat."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from resumer.device import cuda
from resumer.ipc.status_page import Slot
from resumer.patches.determinism import Kernels
from resumer.rundir.findings import Found
from resumer.training.loop.observer import Observer
from resumer.training.records.reporter import Reporter


def choose(wanted: bool | None, earlier: Mapping[str, Any], *, can_be_strict: bool) -> dict[str, bool]:
    """The entries for the manifest's `started_with`. `earlier` is that of the checkpoint, if there is one.

    By default the kernels are strict. If an operation then fails, the supervisor starts the ranks again with
    `can_be_strict` off. With no supervisor it is off from the start.
    """
    if wanted is not None:
        return {"deterministic": wanted, "warn_only": False}
    deterministic = bool(earlier.get("deterministic", True))
    return {"deterministic": deterministic, "warn_only": bool(earlier.get("warn_only")) or not can_be_strict}


class Determinism(Observer):
    def __init__(
        self,
        chosen: Mapping[str, Any],
        reporter: Reporter,
        patches: contextlib.ExitStack,
        *,
        by_default: bool,
    ) -> None:
        self._reporter = reporter
        self.kernels: Kernels | None = None
        if chosen["deterministic"]:
            self.kernels = Kernels(self._alerted, warn_only=chosen["warn_only"])
            patches.callback(self.kernels.install())
            reporter.page[Slot.MAY_RELAX] = int(by_default and not chosen["warn_only"])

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
        if "Attention" in operation:
            advice = "If no other operation is named, pass deterministic=True to resumer.start."
        self._reporter.found(
            Found.NOT_REPEATABLE, f"{operation} ran with a kernel that is not deterministic. {advice}"
        )
