"""Turn on torch's deterministic kernels, and the settings of cuDNN, cuBLAS and flash-attn that go with them."""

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
from torch.nn import attention

from resumer.patches import base, before_script

_FLASH_REFUSAL = "deterministic backward not supported"
"""In the words of FlashAttention 3 and 4."""
_ALERT = re.compile(
    r"(.+?) (?:does not have a deterministic implementation|defaults to a non-deterministic algorithm)"
)
_VARIABLES = {**before_script.CUBLAS, "FLASH_ATTENTION_DETERMINISTIC": "1"}
_ATTENTION_BACKWARD_PASSES = (
    "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_efficient_attention_backward",
    "_flash_attention_backward",
    "_efficient_attention_backward",
)


class _Alerts:
    """Take the place of the pattern in a filter of warnings, and so see each warning before any is ignored."""

    def __init__(self, on_alert: Callable[[str], None]) -> None:
        self._on_alert = on_alert

    def match(self, text: str) -> bool:
        alert = _ALERT.match(text)
        if alert:
            self._on_alert(alert[1])
        return bool(alert)


class Kernels:
    """Turn torch's deterministic kernels on, and keep them on.

    With `warn_only`, an operation that has no deterministic kernel runs, and `on_alert` gets its name. Attention then
    takes its nondeterministic kernel too, unless `strict_attention` is set.
    """

    def __init__(
        self, on_alert: Callable[[str], None], *, warn_only: bool, strict_attention: bool = False
    ) -> None:
        self._warn_only = warn_only
        self._strict_attention = strict_attention
        self._filter: Any = ("ignore", _Alerts(on_alert), UserWarning, None, 0)

    def install(self) -> base.Undo:
        """Turn the mode on, with all that goes with it."""
        cudnn = torch.backends.cudnn
        undo = contextlib.ExitStack()
        # Filling every new tensor only helps a script that reads memory before writing it, and slows all others.
        undo.callback(base.replace(torch.utils.deterministic, "fill_uninitialized_memory", False))
        undo.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        undo.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
        for name, value in _VARIABLES.items():
            if name not in os.environ:
                os.environ[name] = value
                undo.callback(os.environ.pop, name, None)
        # Or a script that ignores warnings would hide an alert.
        for name in ("_add_filter", "resetwarnings"):
            base.require(warnings, name)
            change = functools.partial(self._change_filters, getattr(warnings, name))
            undo.callback(base.replace(warnings, name, change))
        if self._strict_attention:
            undo.callback(install_strict_attention())
        self.switch(on=True)
        return undo.close

    def switch(self, *, on: bool) -> None:
        """Turn the deterministic mode on or off. cuDNN's benchmark is off either way."""
        torch.use_deterministic_algorithms(on, warn_only=on and self._warn_only)
        torch.backends.cudnn.benchmark = False
        torch.backends.cudnn.deterministic = on
        self._put_filter_first()

    def settle(self) -> bool:
        """Take back what the script has set since, and return whether it had changed a switch."""
        changed = torch.backends.cudnn.benchmark or not torch.are_deterministic_algorithms_enabled()
        self.switch(on=True)
        if self._strict_attention:
            _avoid_cudnn_attention()
        return bool(changed)

    def _change_filters(self, change: Callable[..., None], *args: Any, **options: Any) -> None:
        change(*args, **options)
        self._put_filter_first()

    def _put_filter_first(self) -> None:
        filters: Any = warnings.filters
        filters[:] = [self._filter, *(other for other in filters if other is not self._filter)]


def intercept_flash_attention(on_refusal: Callable[[Exception], None]) -> base.Undo:
    """Call `on_refusal` before the script can catch flash-attn's refusal, which comes in the backward pass."""
    base.require(torch.autograd, _engine_run_backward="t_outputs, ...")
    original = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def run_backward(*args: Any, **options: Any) -> Any:
        try:
            return original(*args, **options)
        except Exception as error:
            if _FLASH_REFUSAL in str(error).lower():
                on_refusal(error)
            raise

    return base.replace(torch.autograd, "_engine_run_backward", run_backward)


def install_strict_attention() -> base.Undo:
    """Make attention deterministic, while all other kernels only warn.

    Under `warn_only`, torch's attention takes its nondeterministic backward pass, though it has another. So the mode is
    strict for the length of those calls, which then never refuse. It is done in the dispatcher, which compiled code
    passes through too. Should that have no effect, torch warns, and the run is not called exact.
    """
    base.require(attention, _sdpa_kernel="backends, ...")
    base.require(torch.library.Library, _destroy="self")
    base.require(torch._C, _dispatch_keyset_full_after="key")
    enable = attention._sdpa_kernel

    @functools.wraps(enable)
    def enable_without_cudnn(*args: Any, **options: Any) -> None:
        enable(*args, **options)
        _avoid_cudnn_attention()

    undo = contextlib.ExitStack()
    undo.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
    undo.callback(base.replace(attention, "_sdpa_kernel", enable_without_cudnn))
    library = torch.library.Library("aten", "IMPL")
    undo.callback(library._destroy)
    later_keys = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    for name in _ATTENTION_BACKWARD_PASSES:
        kernel = functools.partial(_run_strictly, getattr(torch.ops.aten, name).default, later_keys)
        library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return undo.close


def _avoid_cudnn_attention() -> None:
    """Turn cuDNN's attention off, as the strict mode does, unless the script may leave torch no other."""
    if torch.backends.cuda.math_sdp_enabled():
        torch.backends.cuda.enable_cudnn_sdp(False)


def _run_strictly(operator: Any, later_keys: Any, keys: Any, *args: Any, **options: Any) -> Any:
    """Pass a call on to the operator's real kernel, with the strict mode in place of `warn_only`."""
    mode = torch.get_deterministic_debug_mode()
    if mode:
        torch.set_deterministic_debug_mode("error")
    try:
        return operator.redispatch(keys & later_keys, *args, **options)
    finally:
        torch.set_deterministic_debug_mode(mode)
