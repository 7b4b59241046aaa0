"""Name the state that no checkpoint can hold, so that the user is told of it.

`why` explains an object whose state is in another thread or process, or that does not show it. `Watched` notices when
the loop changes an object that is not stored, though training may depend on it.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import subprocess
import sys
import types
from collections.abc import Callable, Container
from concurrent.futures import Future
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np

from resumer import files
from resumer.files import open_files
from resumer.snapshot import digests, kinds, links, redaction
from resumer.snapshot.graph import Node, ObjectGraph, name_of
from resumer.snapshot.kinds import Kind

_STREAM = "If it gives training data, port the script by hand, and make it with run.stream(iterable)."
_DATA = ("tokenizers.Tokenizer", "sentencepiece", "tiktoken", "datasets", "pyarrow")
"""The walk does not look into these, but it matters which one a variable has."""
_WITH_STATE = ("_hash", "_blake2", "_sha", "_md5", "zlib", "_bz2", "_lzma", "_zstd", "pyexpat")
"""The standard library's other types that cannot be pickled never change, or belong to the process."""


def why(value: Any, *, is_lost: bool = False) -> str | None:
    """Return what the object is and what to do about it, or None if a resume needs nothing of it.

    `is_lost`: the loop has made it, it cannot be stored, and no code that runs again makes it again.
    """
    cls = type(value)
    kind = kinds.of_class(cls).kind
    if cls is redaction.Secret:
        return "a secret, which is never stored."
    if is_lost and kinds.is_listed(cls, _DATA):
        return f"a {cls.__name__}, which cannot be stored."
    if is_lost and isinstance(value, Future) and _may_give_something(value):
        return "a Future, whose result comes from another thread or process."
    if kind is Kind.NOT_SAVED or isinstance(value, subprocess.CompletedProcess):
        return None
    if cls is types.FunctionType and kinds.is_listed(value, kinds.NOT_SAVED_MODULES):
        return None
    if kinds.is_file(cls):
        position = links.position(value)
        is_unknown = position == -1 or (is_lost and position is not None)
        return f"a file whose position is not known. {_STREAM}" if is_unknown else None
    if cls is types.GeneratorType:
        state = inspect.getgeneratorstate(value)
        is_open = state == inspect.GEN_SUSPENDED or (is_lost and state == inspect.GEN_CREATED)
        return f"a generator, whose position cannot be saved. {_STREAM}" if is_open else None
    if hasattr(cls, "__next__") and (kind is Kind.UNSEEN or (kind is Kind.NATIVE and _hides_state(value))):
        return f"an iterator, whose position cannot be saved. {_STREAM}"
    if kind is Kind.UNSEEN:
        return (
            None if _has_ended(value) else f"a {cls.__name__}, whose state is in another thread or process."
        )
    if any(kinds.class_name(base) == "sqlite3.Connection" for base in cls.__mro__):
        return "a database in memory, which cannot be stored." if _is_in_memory(value) else None
    if kind is Kind.NATIVE and _may_hold_state(value):
        is_lost = is_lost or _hides_state(value)
    return f"a {cls.__name__}, which cannot be stored." if is_lost else None


def _may_give_something(future: Future[Any]) -> bool:
    if not future.done():
        return True
    return not future.cancelled() and future.exception() is None and future.result() is not None


def _may_hold_state(value: Any) -> bool:
    if type(value) is memoryview:
        return "released" not in repr(value) and not value.readonly
    package = type(value).__module__.partition(".")[0]
    if package == "builtins":  # An extension type that names no module. Python's own are not on the heap.
        return bool(type(value).__flags__ & kinds.HEAP_TYPE)
    return package not in sys.stdlib_module_names or package.startswith(_WITH_STATE)


def _is_in_memory(connection: Any) -> bool:
    try:
        cursor = connection.cursor()
        cursor.row_factory = None
        _, _, file = cursor.execute("PRAGMA database_list").fetchall()[0]
    except connection.Error:  # It is closed, or another thread's.
        return False
    return not file


def _hides_state(value: Any) -> bool:
    return digests.of_native(value) is None


def _has_ended(value: Any) -> bool:
    if isinstance(value, BaseProcess):
        return bool(vars(value).get("_closed")) or not value.is_alive()
    return isinstance(value, subprocess.Popen) and value.returncode is not None


def _of_tokenizer(tokenizer: Any) -> object:
    """Return a tokenizer's settings, but for padding and truncation: Transformers sets those anew for each call."""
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
    "PIL.Image.Image": lambda image: vars(image).get("_im") and digests.of_bytes(image.tobytes()),
    "threading.Event": lambda event: event.is_set(),
    "mmap.mmap": lambda pages: (pages.tell(), memoryview(pages).readonly or digests.of_bytes(pages)),
    "_ctypes.Array": digests.of_bytes,
    "_ctypes.Structure": digests.of_bytes,
}
"""By a class's name: a function whose result changes when the object does."""


class Watched:
    """The objects that are not stored but can be read, as they were when the loop was entered."""

    def __init__(self, graph: ObjectGraph) -> None:
        self._at_entry: dict[Node, tuple[Callable[[Any], object], object]] = {}
        for node in graph.nodes:
            read = _reader_of(node.cls)
            if node.kind is Kind.ARRAY:
                read = _reader_of_array(node.get()) or read
            before = read and _state(read, node)
            if read and before is not None:
                self._at_entry[node] = read, before

    def changed(self, counted: Container[Node]) -> dict[str, str]:
        """Return a sentence for each of the counted objects that has changed, by its name."""
        sentences = {}
        for node, (read, before) in self._at_entry.items():
            now = _state(read, node)
            if now is not None and now != before and node in counted:
                sentences[name_of(node.path)] = (
                    f"is a {node.cls.__name__} that the loop has changed, and cannot be stored."
                )
        return sentences


@functools.cache
def _reader_of(cls: Any) -> Callable[[Any], object] | None:
    names = map(kinds.class_name, cls.__mro__)
    return next((_READERS[name] for name in names if name in _READERS), None)


def _state(read: Callable[[Any], object], node: Node) -> object:
    """Read an object's state. Return None if it is gone or closed."""
    with contextlib.suppress(Exception):
        return read(node.get())
    return None


def _reader_of_array(array: Any) -> Callable[[Any], object] | None:
    """Return the reader for a writable file's array, or for one with objects that the walk does not reach."""
    is_numpy = isinstance(array, np.ndarray)
    if (not is_numpy or array.flags.writeable) and digests.is_constant(array):
        return _time_of_last_write
    if is_numpy and array.dtype.hasobject and not (type(array) is np.ndarray and array.dtype == object):
        return lambda records: digests.of_items(records.reshape(-1).tolist())
    return None


def _time_of_last_write(array: Any) -> int | None:
    """Return when the file under a writable mapped array was last written. It may be far too large to hash."""
    mapping = digests.mapping_of(array)
    if mapping is None or mapping.rights != "rw-s" or files.is_watched(mapping.path):
        return None
    open_files.flush_mappings([mapping.path])
    return os.stat(mapping.path).st_mtime_ns
