"""Read and restore the entries of a function with `functools.lru_cache`, which has no interface for them."""

from __future__ import annotations

import functools
import gc
import types
from collections.abc import Iterable
from typing import Any

Entry = tuple[tuple[Any, ...], tuple[tuple[str, Any], ...], Any]
"""The arguments of a call, its keywords, and its result."""


def function_of(cached: Any) -> Any:
    """Return the function behind a cache, or None if it is not written in Python."""
    wrapped = vars(cached).get("__wrapped__")
    function = wrapped.__func__ if type(wrapped) is types.MethodType else wrapped
    return function if type(function) is types.FunctionType else None


def entries(cached: Any) -> tuple[Entry, ...]:
    """Return a cache's entries. The one that would be dropped next comes first."""
    info = cached.cache_info()
    parts = gc.get_referents(cached)
    if info.maxsize is None:
        pairs = list(parts[1].items())
    else:  # After its class come the key, the result and the class of each link in its list.
        links = parts[1 : 1 + 3 * info.currsize]
        pairs = list(zip(links[::3], links[1::3], strict=True))
    is_typed = cached.cache_parameters()["typed"]
    return tuple((*_call_of(key, is_typed), result) for key, result in pairs)


def _call_of(key: Any, is_typed: bool) -> tuple[tuple[Any, ...], tuple[tuple[str, Any], ...]]:
    """Return the arguments and keywords of the call that has this key.

    A key has the arguments, then a mark and the keywords, and then, if the cache is typed, the class of each value.
    """
    if type(key) is not tuple:
        return (key,), ()
    mark = next((position for position, part in enumerate(key) if part is _keyword_mark()), None)
    if mark is None:
        arguments = key[: len(key) // 2] if is_typed else key
        return arguments, ()
    rest = key[mark + 1 :]
    count = (len(rest) - mark) // 3 if is_typed else len(rest) // 2
    return key[:mark], tuple(zip(rest[: 2 * count : 2], rest[1 : 2 * count : 2], strict=True))


@functools.cache
def _keyword_mark() -> object:
    """Return the private object that `lru_cache` puts ahead of the keywords in a key."""
    probe: Any = functools.cache(dict)
    probe(name=None)
    (key,) = gc.get_referents(probe)[1]
    return key[0]


def _stand_in(*arguments: Any, resumer_result: Any = None, **keywords: Any) -> Any:
    return resumer_result


def fill(cached: Any, wanted: Iterable[Entry]) -> None:
    """Give a cache these entries. Each call is made again, while the function's code only returns the result."""
    function = function_of(cached)
    code = function.__code__
    defaults = function.__kwdefaults__
    cached.cache_clear()
    function.__code__ = _stand_in.__code__.replace(co_freevars=code.co_freevars)
    try:
        for arguments, keywords, result in wanted:
            function.__kwdefaults__ = {"resumer_result": result}
            cached(*arguments, **dict(keywords))
    finally:
        function.__code__ = code
        function.__kwdefaults__ = defaults
