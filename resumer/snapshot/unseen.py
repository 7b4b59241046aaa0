"""State that no checkpoint can hold: it is in another thread or process, or inside an object that does not show it."""

from __future__ import annotations

import inspect
import subprocess
import sys
import types
from concurrent.futures import Future
from multiprocessing.process import BaseProcess
from typing import Any

from resumer.snapshot import digests, kinds, links, redaction
from resumer.snapshot.kinds import Kind

_STREAM = "If it gives training data, make it with run.stream(iterable)."
_DATA = ("tokenizers.Tokenizer", "sentencepiece", "tiktoken", "datasets", "pyarrow")
"""The walk does not look into these, but it matters which one a variable has."""
_WITH_STATE = ("_hash", "_blake2", "_sha", "_md5", "zlib", "_bz2", "_lzma", "_zstd", "pyexpat")
"""The standard library's other types that cannot be pickled never change, or belong to the process."""


def why(value: Any, *, is_lost: bool = False) -> str | None:
    """What the object is, and what to do about it. None if a resume needs nothing of it.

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
    if hasattr(cls, "__next__") and (kind is Kind.UNSEEN or (kind is Kind.NATIVE and _is_closed(value))):
        return f"an iterator, whose position cannot be saved. {_STREAM}"
    if kind is Kind.UNSEEN:
        return (
            None if _has_ended(value) else f"a {cls.__name__}, whose state is in another thread or process."
        )
    if any(kinds.class_name(base) == "sqlite3.Connection" for base in cls.__mro__):
        return "a database in memory, which cannot be stored." if _is_in_memory(value) else None
    if kind is Kind.NATIVE and _may_hold_state(value):
        is_lost = is_lost or _is_closed(value)
    return f"a {cls.__name__}, which cannot be stored." if is_lost else None


def _may_give_something(future: Future[Any]) -> bool:
    if not future.done():
        return True
    return not future.cancelled() and future.exception() is None and future.result() is not None


def _may_hold_state(value: Any) -> bool:
    if type(value) is memoryview:
        return "released" not in repr(value) and not value.readonly
    package = type(value).__module__.partition(".")[0]
    return package not in sys.stdlib_module_names or package.startswith(_WITH_STATE)


def _is_in_memory(connection: Any) -> bool:
    try:
        cursor = connection.cursor()
        cursor.row_factory = None
        _, _, file = cursor.execute("PRAGMA database_list").fetchall()[0]
    except connection.Error:  # It is closed, or another thread's.
        return False
    return not file


def _is_closed(value: Any) -> bool:
    return digests.of_native(value) is None


def _has_ended(value: Any) -> bool:
    if isinstance(value, BaseProcess):
        return bool(vars(value).get("_closed")) or not value.is_alive()
    return isinstance(value, subprocess.Popen) and value.returncode is not None
