"""What the script has wrapped around a loop of resumer's, such as `enumerate`, `zip` or a progress bar.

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
    """Do not keep it: an `enumerate` that stays alive would hide the end of its `for` statement."""

    counters: list[Any] = field(default_factory=list)
    """Each `enumerate` that counts the loop's own items."""
    lost_counter: bool = False
    """Some `enumerate` counts the items of another wrapper."""
    stateful: list[str] = field(default_factory=list)
    """The wrappers whose state a resume does not bring back."""


def count_of(counter: Any) -> int:
    """The number that the `enumerate` will give next."""
    return int(counter.__reduce__()[1][1])


def set_count(counter: Any, count: int) -> bool:
    """An `enumerate` reads its count only after its iterator has answered, so it can be moved from there.

    Python has no way to do that while a progress bar's generator is running. The count is the object's first field.
    """
    stored = ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)
    if stored.value == count_of(counter):
        stored.value = count
    return count_of(counter) == count


def find(iterator: object, caller: object) -> Wrapping:
    """Call from `__next__`. `caller` is the object on which that was called, which leads to `iterator`."""
    wrapping, one_to_one, layers = Wrapping(), True, {}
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
    for each in _made_after(iterator) if one_to_one else gc.get_objects():
        if type(each) is types.GeneratorType:
            if layers and each.gi_running and id(each.gi_frame) in layers:
                known[id(each)] = layers[id(each.gi_frame)]
        elif type(each) in _BUILT_IN:
            candidates.append((each, _inputs(each)))
    while found := [
        pair for pair in candidates if id(pair[0]) not in known and any(id(i) in known for i in pair[1])
    ]:
        for wrapper, inputs in found:
            direct = all(known.get(id(each), True) for each in inputs)
            known[id(wrapper)] = direct and type(wrapper) in (enumerate, map, zip)
            if type(wrapper) is enumerate:
                wrapping.counters += [wrapper] * direct
                wrapping.lost_counter |= not direct
            elif not _is_stateless(wrapper, inputs, known):
                wrapping.stateful.append(type(wrapper).__name__)
    return wrapping


def _made_after(iterator: object) -> list[Any]:
    """Wrappers are made after what they wrap, so a few young objects are enough. All take a tenth of a second."""
    youngest = gc.get_objects(0)  # In the order in which they were made
    for count, each in enumerate(reversed(youngest)):
        if each is iterator:
            return youngest[len(youngest) - count :]
    young = gc.get_objects(1)
    return youngest + young if any(each is iterator for each in young) else gc.get_objects()


def _is_wrapper(frame: types.FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR) or frame.f_code.co_name == "__next__"


def _inputs(wrapper: object) -> list[Any]:
    referents = (each if type(each) is tuple else [each] for each in gc.get_referents(wrapper))
    return [
        each
        for several in referents
        for each in several
        if hasattr(type(each), "__next__") and type(each) is not type
    ]


def _is_stateless(wrapper: object, inputs: list[Any], known: dict[int, bool]) -> bool:
    """What comes before the loop in a `zip` has given its item already when the state is saved."""
    others_resume = id(inputs[0]) in known and all(isinstance(each, Resumable) for each in inputs[1:])
    return type(wrapper) in (zip, map, filter) and others_resume
