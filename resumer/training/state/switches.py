"""torch's global switches that change results, such as TF32. A loop may turn them, and no variable leads to them."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch

from resumer.training.restore.saved import SavedState
from resumer.training.state.component import Capture

SWITCHES = ".switches"

Switch = tuple[Callable[[], Any], Callable[[Any], Any]]


def _attribute(path: str) -> Switch:
    """Of `torch.backends`."""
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


def _flushes_denormals() -> bool:
    """torch has no getter. The processor's flag holds for Python's numbers too."""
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
)


@functools.cache
def _table() -> dict[str, Switch]:
    """The older switches for precision come first, since each also sets the newer ones."""
    return {
        "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        "threads": (torch.get_num_threads, torch.set_num_threads),
        "flush denormal": (_flushes_denormals, torch.set_flush_denormal),
        **_autocast("cpu"),
        **_autocast("cuda"),
        **{path: _attribute(path) for path in _ATTRIBUTES},
        **{f"{kernel} attention": _attention(kernel) for kernel in ("flash", "mem_efficient", "math")},
    }


def _read() -> dict[str, Any]:
    found = {}
    for name, (get, _) in _table().items():
        # Not every torch has each, and an older switch cannot be read once a newer one contradicts it.
        with contextlib.suppress(AttributeError, RuntimeError):
            found[name] = get()
    return found


class Switches:
    """Implements `Component`."""

    def __init__(self) -> None:
        self._at_entry = _read()

    def note_setup(self) -> None:
        self._at_entry = _read()

    def collect(self, capture: Capture) -> None:
        if turned := {name: now for name, now in _read().items() if now != self._at_entry.get(name)}:
            capture.of_process.add(SWITCHES, turned)

    def restore(self, saved: SavedState) -> None:
        wanted = saved.get(SWITCHES) or {}
        for name, (_, set_to) in _table().items():
            if name in wanted and name in _read():
                set_to(wanted[name])
