"""Objects that no checkpoint holds, though training may depend on them. One that the loop changes is named."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from resumer.snapshot import digests, kinds
from resumer.snapshot.graph import Node, ObjectGraph, name_of
from resumer.snapshot.kinds import Kind
from resumer.snapshot.view import View

_MS_SYNC = 4


def _of_tokenizer(tokenizer: Any) -> object:
    """Padding and truncation are left out: Transformers sets them anew for each call."""
    parts = (tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.post_processor)
    return (
        tokenizer.get_vocab_size(with_added_tokens=False),
        sorted(tokenizer.get_added_tokens_decoder()),
        getattr(tokenizer.model, "dropout", None),
        [part and part.__getstate__() for part in parts],
    )


_READERS: dict[str, Callable[[Any], object]] = {
    "tokenizers.Tokenizer": _of_tokenizer,
    "tokenizers.implementations.base_tokenizer.BaseTokenizer": lambda outer: _of_tokenizer(outer._tokenizer),
    "datasets.arrow_dataset.Dataset": lambda dataset: dataset._fingerprint,
    "sqlite3.Connection": lambda connection: connection.total_changes,
    "threading.Event": lambda event: event.is_set(),
    "mmap.mmap": lambda pages: (pages.tell(), memoryview(pages).readonly or digests.of_bytes(pages)),
    "_ctypes.Array": digests.of_bytes,
    "_ctypes.Structure": digests.of_bytes,
}
"""By a class's name: a function whose result changes when the object does."""


class Watched:
    """Made when the loop is entered."""

    def __init__(self, index: ObjectGraph) -> None:
        self._at_entry: dict[Node, tuple[Callable[[Any], object], object]] = {}
        for node in index.nodes:
            read = _reader_of(node.cls)
            if node.kind is Kind.ARRAY and _is_writable(node.get()) and digests.is_constant(node.get()):
                read = _time_of_last_write
            if read:
                self._at_entry[node] = read, _state(read, node)

    def changed(self, view: View) -> dict[str, str]:
        """Return a sentence for each that has changed, by its name."""
        sentences = {}
        for node, (read, before) in self._at_entry.items():
            now = _state(read, node)
            if now is not None and now != before and node in view.nodes:
                sentences[name_of(node.path)] = (
                    f"is a {node.cls.__name__} that the loop has changed, and cannot be stored."
                )
        return sentences


@functools.cache
def _reader_of(cls: Any) -> Callable[[Any], object] | None:
    names = map(kinds.class_name, cls.__mro__)
    return next((_READERS[name] for name in names if name in _READERS), None)


def _state(read: Callable[[Any], object], node: Node) -> object:
    """Return None for an object that is gone or closed."""
    with contextlib.suppress(Exception):
        return read(node.get())
    return None


def _is_writable(array: Any) -> bool:
    return not isinstance(array, np.ndarray) or bool(array.flags.writeable)


def _time_of_last_write(array: Any) -> int | None:
    """Look at the file under a writable mapped array, which may be far too large to hash."""
    mapping = digests.mapping_of(array)
    if mapping is None or mapping.rights != "rw-s":
        return None
    # Linux stamps the file when a clean page is written to, so all pages have to be clean from here on.
    ctypes.CDLL(None).msync(ctypes.c_void_p(mapping.start), ctypes.c_size_t(mapping.size), _MS_SYNC)
    return os.stat(mapping.path).st_mtime_ns
