"""Hash values that are too large or too opaque to compare part by part. A digest changes when its value does."""

from __future__ import annotations

import ast
import contextlib
import copyreg
import io
import itertools
import marshal
import os
import pickle
import re
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from resumer.checkpoint.format import sharded, tensors
from resumer.cpython import frames
from resumer.snapshot import contents, kinds
from resumer.snapshot.kinds import Kind

_CHUNK = 2000
"""Items between two chances for another thread to run."""
_LARGE = 16 * 1024**2
_BATCH_BYTES = 256 * 1024**2
"""Bounds the copies that are made of tensors that are not contiguous."""


def of_bytes(data: Any) -> int:
    return xxhash.xxh3_64_intdigest(data)


def size_of(array: Any) -> int:
    """Return the bytes of an array, or of this rank's shard. A tensor without plain memory has 0."""
    plain = array if isinstance(array, np.ndarray) else _plain(array)
    return 0 if plain is None else int(plain.nbytes)


def of_array(array: Any) -> int:
    """Hash the elements of a tensor or array. A tensor without plain memory gives its version counter."""
    if isinstance(array, np.ndarray):
        return 0 if array.dtype.hasobject else of_bytes(raw(array))
    if array.is_sparse and not sharded.is_dtensor(array):  # Its counter misses changes to its values.
        return hash((of_array(array._indices()), of_array(array._values())))
    plain = _plain(array)
    if plain is None:
        return int(array._version)
    return _of_plain({0: plain})[0]


def of_those_on_devices(values: Iterable[Any]) -> dict[int, int]:
    """Return `of_array` of each value that is a tensor on a GPU, by its id. The host waits once for many."""
    digests: dict[int, int] = {}
    batch = {}
    size = 0
    for value in filter(_is_on_device, values):
        batch[id(value)] = _plain(value)
        size += size_of(value)
        if size > _BATCH_BYTES:
            digests |= _of_plain(batch)
            batch = {}
            size = 0
    return digests | _of_plain(batch)


def _is_on_device(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor) and not value.is_cpu and _plain(value) is not None


def _of_plain(plain: dict[int, Any]) -> dict[int, int]:
    flat = {str(key): tensor.resolve_conj().resolve_neg().contiguous() for key, tensor in plain.items()}
    return {int(key): hash(tuple(numbers)) for key, numbers in tensors.fingerprint_all(flat).items()}


def raw(array: Any) -> Any:
    """Return a NumPy array's bytes in C order, without a copy if its memory has them so."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _plain(tensor: Any) -> Any:
    """Return the ordinary tensor that has this one's elements on this rank, or None if there is none."""
    if sharded.is_dtensor(tensor):
        tensor = sharded.local(tensor)
    own_storage = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if own_storage or torch.nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
        return None
    if tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        return None
    if tensor.numel() and not tensor.untyped_storage().nbytes():  # FSDP frees the memory under its tensors.
        return None
    if 0 not in tensor.stride():
        return tensor.detach()
    # An expanded tensor repeats its elements. Each is taken once.
    return tensor.detach()[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def is_constant(array: Any) -> bool:
    """Return whether it is read-only or a file's content. Such a file may be slow to read, and is not stored."""
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        return True
    mode = array.mode if isinstance(array, np.memmap) else None
    if mode == "w+":  # Each attempt's set-up empties that file.
        return False
    if mode != "r+" and size_of(array) < _LARGE:  # Storing it is quicker than asking the kernel.
        return False
    mapping = mapping_of(array)
    return mapping is not None and mapping.rights != "rw-p"


class Mapping(NamedTuple):
    """A file that is mapped into this process."""

    start: int
    size: int
    rights: str
    path: str


def mapping_of(array: Any) -> Mapping | None:
    """Return the file whose pages hold the array's elements, if there is one."""
    address = array.ctypes.data if isinstance(array, np.ndarray) else _plain(array).data_ptr()
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="surrogateescape") as lines:
        for line in lines:
            span, rights, _, _, _, *name = line.rstrip("\n").split(maxsplit=5)
            start, end = (int(bound, 16) for bound in span.split("-"))
            is_file = name and name[0].startswith("/") and not name[0].startswith("/dev/")
            if start <= address < end and is_file:
                return Mapping(start, end - start, rights, name[0])
    return None


def of_items(container: Any, closed: list[Any] | None = None, replacing: dict[str, str] | None = None) -> int:
    """Hash a large container and all that is in it. Objects that do not show their state are added to `closed`."""
    total = xxhash.xxh3_64()
    is_set = kinds.of(container).container in (set, frozenset)
    remaining = iter(contents.items(container)) if is_set else contents.iter_items(container)
    for chunk in iter(lambda: list(itertools.islice(remaining, _CHUNK)), []):
        try:
            data = marshal.dumps(chunk, 2)
        except ValueError:  # It holds more than plain values.
            data = _hashable_bytes(chunk, [] if closed is None else closed, strict=False)
        for text, marker in (replacing or {}).items():
            data = data.replace(os.fsencode(text), marker.encode())
        total.update(data)
    return total.intdigest()


def of_native(value: Any) -> int | None:
    """Hash an object of an extension type. Return None if it does not show its state."""
    try:
        return of_bytes(_hashable_bytes([value], [], strict=True))
    except Exception:
        return None


def reduced(value: Any) -> Any:
    """Return what pickle would store of an object: the result of `__reduce_ex__`."""
    if type(value) is itertools.count:  # Python 3.14 pickles nothing of itertools.
        shown = re.fullmatch(r"count\(([-+.\de, ]+)\)", repr(value))
        if shown:
            return itertools.count, ast.literal_eval(f"{shown[1]},")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        reduce = copyreg.dispatch_table.get(type(value))
        return reduce(value) if reduce else value.__reduce_ex__(4)


class _HashPickler(pickle.Pickler):
    """A pickler whose bytes are only hashed, and never loaded. If `strict`, an object that hides its state raises."""

    def __init__(self, file: io.BytesIO, on_devices: dict[int, int] | None, *, strict: bool) -> None:
        """Take the digests of tensors on GPUs from `on_devices`. With None, only collect those in `deferred`."""
        super().__init__(file, 4)
        self.strict = strict
        self.deferred: list[Any] = []
        self.closed: list[Any] = []
        self._on_devices = on_devices

    def _digest(self, array: Any) -> int:
        if self._on_devices is not None:
            return self._on_devices.get(id(array)) or of_array(array)
        if _is_on_device(array):
            self.deferred.append(array)
            return 0
        return of_array(array)

    def reducer_override(self, value: Any) -> Any:
        kind = kinds.of(value).kind
        if value is str or value is list or kind is Kind.ATOM:
            return NotImplemented
        if kind is Kind.ARRAY:
            return str, (), None, iter([self._digest(value), *contents.items(value)])
        has_state = kind is Kind.OBJECT or (frames.is_script_function(value) and value.__closure__)
        if kind is Kind.NAMESPACE or (callable(value) and not has_state):
            return str, (getattr(value, "__name__", ""),)
        if kind in (Kind.OBJECT, Kind.TUPLE, Kind.LINK):
            return list, (), None, iter([*contents.attributes(value).values(), *contents.items(value)])
        is_unsaved_iterator = kind is Kind.NOT_SAVED and hasattr(type(value), "__next__")
        if self.strict and (kind is Kind.UNSEEN or is_unsaved_iterator):
            raise TypeError("it does not show its state")
        if kind is Kind.NATIVE:
            try:
                return list, (), None, iter(_state_in(reduced(value)))
            except TypeError:
                if self.strict:
                    raise
        if kind is not Kind.NOT_SAVED:
            self.closed.append(value)
        return str, ()


def _state_in(recipe: Any) -> Iterable[Any]:
    """Return the arguments, state and items in a result of `__reduce_ex__`."""
    if isinstance(recipe, str):
        return [recipe]
    return [*recipe[1:3], *(list(items or ()) for items in recipe[3:5])]


def _hashable_bytes(values: list[Any], closed: list[Any], *, strict: bool) -> bytes:
    """Return bytes that change when the values do. Tensors on GPUs are hashed together, for a second pass."""
    file = io.BytesIO()
    pickler = _HashPickler(file, None, strict=strict)
    pickler.dump(values)
    closed += pickler.closed
    if pickler.deferred:
        file = io.BytesIO()
        _HashPickler(file, of_those_on_devices(pickler.deferred), strict=strict).dump(values)
    return file.getvalue()
