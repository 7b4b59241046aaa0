"""Deterministic attention, while all other kernels only warn.

Under `warn_only`, torch's attention takes its nondeterministic backward pass, though it has another. So the mode is
strict for the length of those calls, which then never refuse. It is done in the dispatcher, which compiled code passes
through too. Should that have no effect, torch warns, and the run is not called exact.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch.nn import attention

from resumer.patches import base

_BACKWARD_PASSES = (
    "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_efficient_attention_backward",
    "_flash_attention_backward",
    "_efficient_attention_backward",
)
_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


def install() -> base.Undo:
    base.require(attention, "_sdpa_kernel")
    base.require(torch.library.Library, "_destroy")
    enable = attention._sdpa_kernel

    @functools.wraps(enable)
    def enable_without_cudnn(*args: Any, **options: Any) -> None:
        enable(*args, **options)
        avoid_cudnn()

    undo = contextlib.ExitStack()
    undo.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
    undo.callback(base.replace(attention, "_sdpa_kernel", enable_without_cudnn))
    library = torch.library.Library("aten", "IMPL")
    undo.callback(library._destroy)
    for name in _BACKWARD_PASSES:
        kernel = functools.partial(_strictly, getattr(torch.ops.aten, name).default)
        library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return undo.close


def avoid_cudnn() -> None:
    """Turn cuDNN's attention off, as the strict mode does, unless the script may leave torch no other."""
    if torch.backends.cuda.math_sdp_enabled():
        torch.backends.cuda.enable_cudnn_sdp(False)


def _strictly(operator: Any, keys: Any, *args: Any, **options: Any) -> Any:
    mode = torch.get_deterministic_debug_mode()
    if mode:
        torch.set_deterministic_debug_mode("error")
    try:
        return operator.redispatch(keys & _BELOW, *args, **options)
    finally:
        torch.set_deterministic_debug_mode(mode)
