"""Save the global switches that change results, such as TF32. A loop may turn them, and no variable leads to them."""

from __future__ import annotations

import contextlib
import ctypes
import decimal
import functools
import json
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from resumer.snapshot.contents import ABSENT, Scope

_NUMBA_STATE_BYTES = 2512
"""Its `rnd_state_t`: an index, the 624 words of a Mersenne Twister, and a spare normal number."""

Switch = tuple[Callable[[], Any], Callable[[Any], Any]]
"""A getter and a setter."""


def _attribute(path: str) -> Switch:
    """Return the switch that is this attribute of `torch.backends`."""
    owner, _, name = path.rpartition(".")
    return (
        lambda: operator.attrgetter(path)(torch.backends),
        lambda value: setattr(operator.attrgetter(owner)(torch.backends), name, value),
    )


def _attention(kernel: str) -> Switch:
    cuda = torch.backends.cuda
    return getattr(cuda, f"{kernel}_sdp_enabled"), getattr(cuda, f"enable_{kernel}_sdp")


def _autocast(device: str) -> dict[str, Switch]:
    pairs: dict[str, tuple[Any, Any]] = {
        "enabled": (torch.is_autocast_enabled, torch.set_autocast_enabled),
        "dtype": (torch.get_autocast_dtype, torch.set_autocast_dtype),
    }
    return {
        f"{device} autocast {name}": (functools.partial(get, device), functools.partial(set_to, device))
        for name, (get, set_to) in pairs.items()
    }


def _numba_generator(kind: str) -> Switch:
    """Return the switch for a generator of compiled functions, for which Numba has no public interface."""

    def address() -> int:
        return int(getattr(sys.modules.get("numba._helperlib"), f"rnd_get_{kind}_state_ptr")())

    return (
        lambda: ctypes.string_at(address(), _NUMBA_STATE_BYTES),
        lambda state: ctypes.memmove(address(), state, _NUMBA_STATE_BYTES),
    )


def _flushes_denormals() -> bool:
    """Return whether denormals are flushed. torch has no getter, but the flag holds for Python's numbers too."""
    return sys.float_info.min / 2 == 0


_ATTRIBUTES = (
    "cudnn.allow_tf32",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "cudnn.enabled",
    "cuda.matmul.fp32_precision",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
    "mkldnn.enabled",
    "mkldnn.deterministic",
    "opt_einsum.enabled",
    "quantized.engine",
)


@functools.cache
def _table() -> dict[str, Switch]:
    """Return all switches by name. The older ones for precision come first, since each also sets the newer ones."""
    return {
        "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        "grad mode": (torch.is_grad_enabled, torch.set_grad_enabled),
        "anomaly mode": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        "attention's fast path": (
            torch.backends.mha.get_fastpath_enabled,
            torch.backends.mha.set_fastpath_enabled,
        ),
        "NumPy's errors": (lambda: json.dumps(np.geterr()), lambda text: np.seterr(**json.loads(text))),
        "decimal precision": (
            lambda: decimal.getcontext().prec,
            lambda digits: setattr(decimal.getcontext(), "prec", digits),
        ),
        "threads": (torch.get_num_threads, torch.set_num_threads),
        "flush denormal": (_flushes_denormals, torch.set_flush_denormal),
        **_autocast("cpu"),
        **_autocast("cuda"),
        **{path: _attribute(path) for path in _ATTRIBUTES},
        **{
            f"{kernel} attention": _attention(kernel)
            for kernel in ("flash", "mem_efficient", "math", "cudnn")
        },
        **{f"Numba's {kind} generator": _numba_generator(kind) for kind in ("np", "py")},
    }


class Switches(Scope):
    """The switches as variables, so that they are saved and put back as the script's own are."""

    def variables(self) -> dict[str, Any]:
        values = {}
        for name, (get, _) in _table().items():
            # Not every torch has each, and an older switch cannot be read once a newer one contradicts it.
            with contextlib.suppress(AttributeError, RuntimeError):
                values[name] = get()
        return values

    def assign(self, name: str, value: object) -> None:
        if value is not ABSENT:
            _, set_to = _table()[name]
            set_to(value)
