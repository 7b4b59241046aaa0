"""torch's deterministic kernels, and the settings of cuDNN, cuBLAS and flash-attn that go with them."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.deterministic

from resumer.patches import attention, base

_FLASH_REFUSAL = "deterministic backward not supported"
"""In the words of FlashAttention 3 and 4."""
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

    Attention then takes its nondeterministic kernel too, unless `strict_attention` is set.
    """

    def __init__(
        self, on_alert: Callable[[str], None], *, warn_only: bool, strict_attention: bool = False
    ) -> None:
        self._warn_only = warn_only
        self._strict_attention = strict_attention
        self._filter: Any = ("ignore", _Alerts(on_alert), UserWarning, None, 0)

    def install(self) -> base.Undo:
        cudnn = torch.backends.cudnn
        undo = contextlib.ExitStack()
        # Filling every new tensor only helps a script that reads memory before writing it, and slows all others.
        undo.callback(base.replace(torch.utils.deterministic, "fill_uninitialized_memory", False))
        undo.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        undo.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
        for name, value in {
            "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
            "FLASH_ATTENTION_DETERMINISTIC": "1",
        }.items():
            if name not in os.environ:
                os.environ[name] = value
                undo.callback(os.environ.pop, name, None)
        for name in (
            "_add_filter",
            "resetwarnings",
        ):  # Or a script that ignores warnings would hide an alert.
            base.require(warnings, name)
            change = functools.partial(self._change_filters, getattr(warnings, name))
            undo.callback(base.replace(warnings, name, change))
        if self._strict_attention:
            undo.callback(attention.install())
        self.switch(on=True)
        return undo.close

    def switch(self, *, on: bool) -> None:
        torch.use_deterministic_algorithms(on, warn_only=on and self._warn_only)
        torch.backends.cudnn.benchmark = False
        torch.backends.cudnn.deterministic = on
        self._put_filter_first()

    def settle(self) -> bool:
        """Take back what the script has set since. Returns whether it had changed a switch."""
        changed = torch.backends.cudnn.benchmark or not torch.are_deterministic_algorithms_enabled()
        self.switch(on=True)
        if self._strict_attention:
            attention.avoid_cudnn()
        return bool(changed)

    def _change_filters(self, change: Callable[..., None], *args: Any, **options: Any) -> None:
        change(*args, **options)
        self._put_filter_first()

    def _put_filter_first(self) -> None:
        filters: Any = warnings.filters
        filters[:] = [self._filter, *(other for other in filters if other is not self._filter)]


def intercept_flash_attention(on_refusal: Callable[[Exception], None]) -> base.Undo:
    """Call `on_refusal` before the script can catch flash-attn's refusal, which comes in the backward pass."""
    base.require(torch.autograd, "_engine_run_backward")
    plain = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def run_backward(*args: Any, **options: Any) -> Any:
        try:
            return plain(*args, **options)
        except Exception as error:
            if _FLASH_REFUSAL in str(error).lower():
                on_refusal(error)
            raise

    return base.replace(torch.autograd, "_engine_run_backward", run_backward)
