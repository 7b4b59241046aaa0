"""torch's deterministic kernels, and the settings of cuDNN, cuBLAS and flash-attn that go with them."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.deterministic

from resumer.patches import base

_ALERT = re.compile(
    r"(.+?) (?:does not have a deterministic implementation|defaults to a non-deterministic algorithm)"
)


class _Alerts:
    """It takes the place of the pattern in a filter of warnings, and so sees each before any is ignored."""

    def __init__(self, on_alert: Callable[[str], None]) -> None:
        self._on_alert = on_alert

    def match(self, text: str) -> bool:
        found = _ALERT.match(text)
        if found:
            self._on_alert(found[1])
        return bool(found)


class Kernels:
    """With `warn_only`, an operation that has no deterministic kernel runs, and `on_alert` gets its name.

    Attention then takes its nondeterministic kernel too, so that is only the second choice.
    """

    def __init__(self, on_alert: Callable[[str], None], *, warn_only: bool) -> None:
        self._warn_only = warn_only
        self._filter: Any = ("ignore", _Alerts(on_alert), UserWarning, None, 0)

    def install(self) -> base.Undo:
        cudnn = torch.backends.cudnn
        environment = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "FLASH_ATTENTION_DETERMINISTIC": "1"}
        # Filling every new tensor only helps a script that reads memory before writing it, and slows all others.
        refill = base.replace(torch.utils.deterministic, "fill_uninitialized_memory", False)
        before = torch.are_deterministic_algorithms_enabled(), cudnn.benchmark, cudnn.deterministic
        added = {name: value for name, value in environment.items() if name not in os.environ}
        os.environ.update(added)
        self.switch(on=True)

        def undo() -> None:
            refill()
            torch.use_deterministic_algorithms(before[0])
            cudnn.benchmark, cudnn.deterministic = before[1:]
            for name in added:
                os.environ.pop(name, None)

        return undo

    def switch(self, *, on: bool) -> None:
        torch.use_deterministic_algorithms(on, warn_only=on and self._warn_only)
        torch.backends.cudnn.benchmark = False
        torch.backends.cudnn.deterministic = on
        filters: Any = warnings.filters
        filters[:] = [self._filter, *(each for each in filters if each is not self._filter)]

    def settle(self) -> bool:
        """Take back what the script has set since. Returns whether it had changed a switch."""
        changed = torch.backends.cudnn.benchmark or not torch.are_deterministic_algorithms_enabled()
        self.switch(on=True)
        return bool(changed)
