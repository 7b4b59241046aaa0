"""A number that stands for a value, for all that has no parts to look into. No code of the script's runs."""

from __future__ import annotations

import enum
import os
import pathlib
import random
import socket
import tempfile
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import xxhash

from resumer.checkpoint.format import sharded, tensors

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)

WHOLE_BYTES, ALL_WHOLE_BYTES = 8 * 1024**2, 32 * 1024**2
"""An array up to the first size is hashed whole, until the second has been. Of any other, a sample is."""

SAMPLES = 1024
_TEXT = 4096
_BY_REPR = (range, slice, torch.dtype, torch.device, np.dtype)


class Digests:
    """For one description. `salt` is the run's id, so that a digest cannot be looked up in a table."""

    def __init__(self, salt: str, run_dir: str, names: Iterable[str] = ()) -> None:
        """`names` are the run's id and name, which differ in a fork."""
        self._seed, self._bytes_left = xxhash.xxh3_64_intdigest(salt.encode()), ALL_WHOLE_BYTES
        self._temporary = os.path.join(tempfile.gettempdir(), "")
        self._places = (run_dir, os.getcwd())
        # What says where an attempt runs, and not what it computes.
        variables = ("SLURM_JOB_ID", "MASTER_ADDR", "MASTER_PORT", "SLURM_JOB_NODELIST")
        self._incidental = {
            socket.gethostname(),
            *names,
            *filter(None, (os.environ.get(name, "") for name in variables)),
        }
        self._arrays: dict[int, int] = {}

    def of_text(self, text: str) -> int:
        return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"), self._seed)

    def spelled(self, value: Any) -> str:
        """One of SCALARS, at a bounded length."""
        if type(value) is str:
            if value in self._incidental or value.startswith(self._temporary):
                return "incidental"
            for place in self._places if value.startswith("/") else ():
                value = value.replace(place, "", 1)  # The run may have been moved.
        if type(value) in (str, bytes) and len(value) > 2 * _TEXT:
            return f"{len(value)} {value[:_TEXT]!r} {value[-_TEXT:]!r}"
        return hex(value) if type(value) is int else repr(value)

    def of_scalars(self, values: Iterable[Any]) -> int:
        return self.of_text(" ".join(map(self.spelled, values)))

    def of(self, value: Any) -> int | None:
        """None for a value that has parts."""
        kind = type(value)
        if kind in SCALARS:
            return self.of_text(self.spelled(value))
        if issubclass(kind, (torch.Tensor, np.ndarray)):
            if id(value) not in self._arrays:
                self._arrays[id(value)] = (
                    self._tensor(value) if issubclass(kind, torch.Tensor) else self._array(value)
                )
            return self._arrays[id(value)]
        if issubclass(kind, np.generic):
            return self.of_text(np.generic.tobytes(value).hex())
        if kind is pathlib.PosixPath:
            return self.of(str(value))
        if issubclass(kind, _BY_REPR):
            return self.of_text(repr(value))
        if issubclass(kind, enum.Enum):
            return self.of_text(object.__getattribute__(value, "_name_") or "")
        return self._generator(value) if issubclass(kind, GENERATORS) else None

    def _generator(self, value: Any) -> int:
        if issubclass(type(value), torch.Generator):
            return self._tensor(torch.Generator.get_state(value))
        if issubclass(type(value), random.Random):
            return self.of_text(str(hash(random.Random.getstate(value)[1])))
        state = (
            value.get_state(legacy=False)
            if issubclass(type(value), np.random.RandomState)
            else value.bit_generator.state
        )
        inner = {
            key: each.tobytes() if type(each) is np.ndarray else each for key, each in state["state"].items()
        }
        return self.of_text(repr({**state, "state": inner}))

    def _tensor(self, value: torch.Tensor) -> int:
        if sharded.is_dtensor(value):
            value = sharded.local(value)
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            return self.of_text(type(value).__name__)
        form = f"{value.dtype} {value.requires_grad} {value.layout}"
        if value.layout != torch.strided or value.is_nested or value.is_meta or value.is_quantized:
            return self.of_text(form)
        data = value.detach()
        if not self._take(data.nbytes * (1 if data.is_cpu else 16)):  # Bytes on a device cost more.
            data = data[_sample(data.shape)]
        data = data.cpu().resolve_conj().resolve_neg().contiguous()
        return xxhash.xxh3_64_intdigest(tensors.memory(data), self.of_text(f"{form} {value.shape}"))

    def _array(self, value: Any) -> int:
        data = np.ndarray.view(value, np.ndarray)
        form = self.of_text(f"{data.dtype} {data.shape}")
        if data.dtype.hasobject or (issubclass(type(value), np.memmap) and not data.flags.writeable):
            return form  # A file that is mapped for reading is not the run's state, and may be slow to touch.
        return xxhash.xxh3_64_intdigest(
            (data if self._take(data.nbytes) else data[_sample(data.shape)]).tobytes(), form
        )

    def _take(self, size: int) -> bool:
        whole = size <= SAMPLES or size <= min(WHOLE_BYTES, self._bytes_left)
        self._bytes_left -= size * whole
        return whole


def _sample(shape: tuple[int, ...]) -> tuple[slice, ...]:
    """About SAMPLES elements, spread evenly. The shorter dimensions leave more to the longer."""
    steps, left = [1] * len(shape), float(SAMPLES)
    for done, dimension in enumerate(sorted(range(len(shape)), key=shape.__getitem__)):
        count = max(1, min(shape[dimension], int(left ** (1 / (len(shape) - done)))))
        steps[dimension], left = max(1, -(-shape[dimension] // count)), left / count
    return tuple(slice(None, None, step) for step in steps)
