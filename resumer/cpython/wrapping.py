"""Find what the script has wrapped around a loop of resumer's, such as `enumerate`, `zip` or a progress bar.

A resumed pass starts in its middle, but its wrappers start anew. An `enumerate` is moved forward, since scripts
decide by its number when to step, log and validate. Wrappers with other state are named.
"""

from __future__ import annotations

import ctypes
import gc
import inspect
import itertools
import types
from dataclasses import dataclass, field
from typing import Any

from resumer.cpython import frames

_PROGRESS_BARS = ("tqdm", "rich", "fastprogress", "progressbar", "alive_progress")
_ITERTOOLS = (
    kind for kind in vars(itertools).values() if isinstance(kind, type) and hasattr(kind, "__next__")
)
_BUILT_IN = frozenset({enumerate, zip, map, filter, types.GeneratorType, *_ITERTOOLS})


class Resumable:
    """An iterator that keeps its own position in the checkpoint, and so may be zipped with a loop."""


@dataclass
class Wrapping:
    """The wrappers around one loop.

    Do not keep it: an `enumerate` that stays alive would hide the end of its `for` statement.
    """

    counters: list[Any] = field(default_factory=list)
    """Each `enumerate` that counts the loop's own items."""
    lost_counter: bool = False
    """Some `enumerate` counts the items of another wrapper."""
    stateful: list[str] = field(default_factory=list)
    """The wrappers whose state a resume does not bring back."""


def count_of(counter: Any) -> int:
    """Return the number that the `enumerate` will give next."""
    return int(counter.__reduce__()[1][1])


def set_count(counter: Any, count: int) -> bool:
    """Set the number that an `enumerate` will give next, and return whether that worked.

    It reads its count only after its iterator has answered, so it can be moved from there. Python has no way to do
    that while a progress bar's generator is running, so this writes the count, which is the object's first field.
    """
    stored = ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)
    if stored.value == count_of(counter):
        stored.value = count
    return count_of(counter) == count


def find(iterator: object, caller: object) -> Wrapping:
    """Return the wrappers around an iterator.

    Call it from `__next__`. `caller` is the object on which that was called, which leads to `iterator`.
    """
    wrapping = Wrapping()
    one_to_one = True
    layers = {}
    known = {id(caller): True}  # For each wrapper: whether it gives exactly one item for each of the loop's.
    for frame in itertools.takewhile(_is_wrapper, frames.stack()):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        one_to_one &= package in _PROGRESS_BARS
        layers[id(frame)] = one_to_one
        if frame.f_code.co_name == "__next__" and frame.f_code.co_argcount:
            known[id(frame.f_locals.get(frame.f_code.co_varnames[0]))] = one_to_one
        if package not in _PROGRESS_BARS and not frames.is_script(frame):
            wrapping.stateful.append(f"{package}'s {frame.f_code.co_name}")
    candidates = []
    for suspect in _made_after(iterator) if one_to_one else gc.get_objects():
        if type(suspect) is types.GeneratorType:
            if layers and suspect.gi_running and id(suspect.gi_frame) in layers:
                known[id(suspect)] = layers[id(suspect.gi_frame)]
        elif type(suspect) in _BUILT_IN:
            candidates.append((suspect, _inputs(suspect)))
    while True:
        next_layer = [
            (wrapper, inputs)
            for wrapper, inputs in candidates
            if id(wrapper) not in known and not known.keys().isdisjoint(map(id, inputs))
        ]
        if not next_layer:
            return wrapping
        for wrapper, inputs in next_layer:
            direct = all(known.get(id(source), True) for source in inputs)
            known[id(wrapper)] = direct and type(wrapper) in (enumerate, map, zip)
            if type(wrapper) is enumerate and direct:
                wrapping.counters.append(wrapper)
            elif type(wrapper) is enumerate:
                wrapping.lost_counter = True
            elif not _is_stateless(wrapper, inputs, known):
                wrapping.stateful.append(type(wrapper).__name__)


def _made_after(iterator: object) -> list[Any]:
    """Return at least all objects that are younger than the iterator.

    Wrappers are made after what they wrap, so a few young objects are enough. All take a tenth of a second.
    """
    youngest = gc.get_objects(0)  # In the order in which they were made
    for count, value in enumerate(reversed(youngest)):
        if value is iterator:
            return youngest[len(youngest) - count :]
    young = gc.get_objects(1)
    return youngest + young if any(value is iterator for value in young) else gc.get_objects()


def _is_wrapper(frame: types.FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR) or frame.f_code.co_name == "__next__"


def wrapped_by(value: object) -> list[Any]:
    """Return the iterators inside an `enumerate`, a `zip` or their like. Anything else has none."""
    return _inputs(value) if type(value) in _BUILT_IN - {types.GeneratorType} else []


def _inputs(wrapper: object) -> list[Any]:
    """Return the iterators that a built-in wrapper draws from."""
    parts: list[Any] = []
    for referent in gc.get_referents(wrapper):
        parts += referent if type(referent) is tuple else [referent]
    return [part for part in parts if hasattr(type(part), "__next__") and type(part) is not type]


def _is_stateless(wrapper: object, inputs: list[Any], known: dict[int, bool]) -> bool:
    """Return whether a wrapper has nothing to lose in a resume.

    What comes before the loop in a `zip` has given its item already when the state is saved.
    """
    others_resume = id(inputs[0]) in known and all(isinstance(other, Resumable) for other in inputs[1:])
    return type(wrapper) in (zip, map, filter) and others_resume
