"""Read and replace the iterators of the `for` statements in which a generator waits. They have no variables."""

from __future__ import annotations

import collections
import ctypes
import gc
import inspect
import sys
from types import GeneratorType
from typing import Any

from resumer.cpython import frames

_WORD = ctypes.sizeof(ctypes.c_void_p)


def is_suspended(value: object) -> bool:
    return type(value) is GeneratorType and inspect.getgeneratorstate(value) == inspect.GEN_SUSPENDED


def iterators(generator: Any) -> list[Any]:
    """Return the iterators on a suspended generator's stack, outermost first."""
    frame = generator.gi_frame
    in_cells = {*frame.f_code.co_cellvars, *frame.f_code.co_freevars}
    variables = frames.variables(frame)
    in_variables = collections.Counter(id(variables[name]) for name in variables.keys() - in_cells)
    on_stack = []
    for value in gc.get_referents(_owner_of_stack(generator)):  # The variables come first.
        in_variables[id(value)] -= 1
        if hasattr(type(value), "__next__") and in_variables[id(value)] < 0:
            on_stack.append(value)
    return on_stack


def replace_iterator(generator: Any, number: int, new: Any) -> None:
    """Put another iterator in the place of `iterators(generator)[number]`.

    Python has no way to do that, so this looks for the old one's address in the generator's memory.
    """
    present = iterators(generator)
    old = present[number]
    if old is new:
        return
    owner = _owner_of_stack(generator)
    later = sum(other is old for other in present[number + 1 :])
    places_in_use = sum(value is old for value in gc.get_referents(owner))
    words = (ctypes.c_size_t * (owner.__sizeof__() // _WORD)).from_address(id(owner))
    index = [index for index, word in enumerate(words) if word == id(old)][places_in_use - 1 - later]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(new))
    words[index] = id(new)
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(old))


def _owner_of_stack(generator: Any) -> Any:
    return generator if sys.version_info >= (3, 11) else generator.gi_frame
