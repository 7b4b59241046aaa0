"""Check at start-up that this Python's bytecode and objects are read rightly, or state could go unsaved."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator

from resumer.cpython import caches, frames, sets
from resumer.errors import Refused

_PROBE = """
def probe(loop):
    counted, best, summed, captured, handled, overwritten, unused = 0, 9, 0, 1, 2, 3, 4
    read = lambda: captured
    for item in loop():
        overwritten = item
        counted += 1
        if item < best:
            best = overwritten
        try:
            total = sum([summed + number for number in range(item)]) // item
        except ZeroDivisionError:
            total = handled
    return counted, best, total, read()

kept, read_by_function, dropped = 0, 1, 2
def helper():
    return read_by_function
for item in loop():
    dropped = kept = kept + item
"""
_NEEDED = {"counted", "best", "summed", "handled", "captured", "read", "kept", "read_by_function"}
_NOT_NEEDED = {"overwritten", "unused", "dropped"}


def require_readable() -> None:
    """Refuse the run if the variables of a known function and module are not read and written as they must be."""
    try:
        is_readable = _reads_variables() and _reads_caches() and _arranges_sets()
    except Exception:
        is_readable = False
    if not is_readable:
        raise Refused(
            f"resumer cannot read the bytecode of Python {sys.version.split()[0]}, so its checkpoints could lack "
            "some of the script's variables.\nUse Python 3.10 to 3.14, or a newer resumer."
        )


def _reads_variables() -> bool:
    live: set[str] = set()

    def loop() -> Iterator[int]:
        frame = sys._getframe(1)
        live.update(frames.live_variables(frame, at_end=False))
        if frame.f_code.co_name == "probe":
            frames.assign(frame, {"counted": 100})
        yield 0

    namespace = {"loop": loop}
    exec(compile(_PROBE, "<resumer's self-test>", "exec"), namespace)
    result: object = namespace["probe"](loop)  # type: ignore[call-arg]
    return result == (101, 0, 2, 1) and live >= _NEEDED and live.isdisjoint(_NOT_NEEDED)


def _reads_caches() -> bool:
    cached = functools.lru_cache(2)(lambda *_, **__: 3)
    cached(1, name=2)
    return caches.entries(cached) == (((1,), (("name", 2),), 3),)


def _arranges_sets() -> bool:
    original = set(range(100))
    for number in range(3, 97):
        original.remove(number)
    rebuilt = {*list(original)}
    sets.arrange(rebuilt, sets.layout(original))
    return list(rebuilt) == list(original)
