"""Work out from its bytecode which variables a piece of code may still read.

A variable is *live* at a point if some path from there reads it before assigning it.
"""

from __future__ import annotations

import dis
import functools
import itertools
from dataclasses import dataclass, field
from types import CodeType

_LOADS = (
    "LOAD_FAST",
    "LOAD_NAME",
    "LOAD_GLOBAL",
    "LOAD_DEREF",
    "LOAD_CLOSURE",
    "LOAD_CLASSDEREF",
    "LOAD_FROM_DICT",
)
_STORES = tuple(map("_".join, itertools.product(("STORE", "DELETE"), ("FAST", "NAME", "GLOBAL", "DEREF"))))
_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD_NO_INTERRUPT"}
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")
"""Nested code that runs at once, and so reads nothing later."""
_ENDS = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}


@dataclass
class _Instruction:
    name: str
    loads: set[str] = field(default_factory=set)
    stores: set[str] = field(default_factory=set)
    following: list[int] = field(default_factory=list)
    """The instructions that may come next. For FOR_ITER those are the loop's body, and then its exit."""
    handler: int | None = None
    """Where an exception goes."""


@functools.cache
def _listing(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _nested(code: CodeType) -> list[CodeType]:
    """Return the code of the functions, classes and comprehensions that are defined directly in this code."""
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


@functools.cache
def names_used(code: CodeType, *operations: str) -> frozenset[str]:
    """Return the names that these operations have in the code, and in all that is nested in it."""
    own = (instruction.argval for instruction in _listing(code) if instruction.opname in operations)
    return frozenset(own).union(*(names_used(inner, *operations) for inner in _nested(code)))


@functools.cache
def dotted_names(code: CodeType) -> frozenset[tuple[tuple[str, ...], bool]]:
    """Return each name such as `a.b.c` in the code and in all that is nested in it, and whether it is assigned."""
    names = set()
    name: tuple[str, ...] = ()
    for instruction in _listing(code):
        argument = instruction.argval
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR") and name:
            name = (*name, argument)
            is_assigned = not instruction.opname.startswith("LOAD")
            names.add((name, is_assigned))
            name = () if is_assigned else name
        elif instruction.opname.startswith((*_LOADS, "STORE_FAST_LOAD_FAST")):
            name = (argument[-1] if isinstance(argument, tuple) else argument,)
        elif instruction.opname not in ("EXTENDED_ARG", "COPY", "DUP_TOP"):
            name = ()
    return frozenset(names).union(*map(dotted_names, _nested(code)))


@functools.cache
def shared_variables(code: CodeType) -> frozenset[str]:
    """Return those of the code's variables that the functions and classes defined in it may read at any time."""
    if code.co_name != "<module>":
        return frozenset({*code.co_cellvars, *code.co_freevars})
    run_later = (inner for inner in _nested(code) if inner.co_name not in _COMPREHENSIONS)
    return frozenset().union(*map(globals_read, run_later))


@functools.cache
def reads_by_name(code: CodeType) -> bool:
    """Return whether the code may read any of its variables without saying which."""
    dynamic = {"eval", "exec", "globals" if code.co_name == "<module>" else "locals"}
    if not dynamic.isdisjoint(code.co_names) and not dynamic.isdisjoint(globals_read(code)):
        return True
    listed = [entry for entry in _listing(code) if entry.opname not in ("PUSH_NULL", "PRECALL")]
    for name, call in itertools.pairwise(listed):
        if name.argval == "vars" and call.opname.startswith("CALL") and call.arg == 0:
            return True
    return False


def reads_own_module_by_name(code: CodeType) -> bool:
    """Return whether the code, or any nested in it, may read its module's variables without saying which."""
    if (("sys", "modules"), False) in dotted_names(code):
        return True
    return not globals_read(code).isdisjoint({"globals", "eval", "exec"})


def reads_other_modules_by_name(code: CodeType) -> bool:
    """Return whether the code, or any nested in it, may read the variables of its callers."""
    if not names_used(code, "LOAD_ATTR").isdisjoint({"f_globals", "f_locals"}):
        return True
    return "__main__" in names_used(code, "IMPORT_NAME") or (
        "__main__" in code.co_consts and "modules" in code.co_names
    )


def globals_read(code: CodeType) -> frozenset[str]:
    return names_used(code, "LOAD_GLOBAL", "LOAD_NAME")


@functools.cache
def flow_of(code: CodeType) -> Flow:
    return Flow(code)


class Flow:
    """The control flow of one function or module. A position is a frame's `f_lasti`."""

    def __init__(self, code: CodeType) -> None:
        listed = _listing(code)
        self._index = {instruction.offset: index for index, instruction in enumerate(listed)}
        self._code = [self._decode(instruction, index) for index, instruction in enumerate(listed)]
        for index, instruction in enumerate(self._code):
            instruction.following = [
                self._past_prefixes(target) for target in instruction.following if target < len(listed)
            ]
            if instruction.name == "LOAD_FAST_AND_CLEAR":
                self._hide_comprehension_variable(index, listed[index].argval)
        for entry in getattr(dis.Bytecode(code), "exception_entries", ()):
            for offset in range(entry.start, entry.end, 2):
                if offset in self._index:
                    self._code[self._index[offset]].handler = self._index[entry.target]
        self._solved: dict[int | None, list[frozenset[str]]] = {}

    def live(self, position: int, *, at_end: bool = False) -> frozenset[str]:
        """Return the variables that are live once the instruction at this position is done.

        A `for` statement at the position goes into its body, and `at_end` may also leave.
        """
        here = self._at(position)
        live = self._solve(here)
        following = self._code[here].following
        if self._code[here].name == "FOR_ITER" and not at_end:
            following = following[:1]
        return frozenset().union(*(live[index] for index in following))

    def targets(self, position: int) -> set[str]:
        """Return the variables that a `for` statement at this position assigns before its body begins."""
        targets: set[str] = set()
        here = self._at(position)
        if self._code[here].name != "FOR_ITER":
            return targets
        for instruction in self._code[here + 1 :]:
            if not instruction.name.startswith(("STORE_", "UNPACK_", "EXTENDED_ARG")):
                break
            targets |= instruction.stores
        return targets

    def _decode(self, instruction: dis.Instruction, index: int) -> _Instruction:
        """Return which variables an instruction reads and assigns, and which instructions may follow it."""
        name = instruction.opname
        value = instruction.argval
        decoded = _Instruction(name)
        names = {value} if isinstance(value, str) else set()
        if isinstance(value, tuple):
            names = set(value)
        if name == "STORE_FAST_LOAD_FAST":
            decoded.stores = {value[0]}
            decoded.loads = {value[1]} - {value[0]}
        elif name.startswith(_STORES):
            decoded.stores = names
        elif name.startswith(_LOADS) and name != "LOAD_FAST_AND_CLEAR":
            decoded.loads = names
        elif isinstance(value, CodeType) and value.co_name.startswith("<"):  # a comprehension or a lambda
            decoded.loads = set(globals_read(value))
        if name not in _JUMPS | _ENDS:
            decoded.following.append(index + 1)
        if instruction.opcode in dis.hasjrel + dis.hasjabs and name != "SETUP_WITH":
            decoded.following.append(self._index[value])
        return decoded

    def _past_prefixes(self, index: int) -> int:
        while self._code[index].name == "EXTENDED_ARG":
            index += 1
        return index

    def _hide_comprehension_variable(self, start: int, name: str) -> None:
        """Take a comprehension's own variable out of its instructions.

        From Python 3.12 on it shares a slot with any outer variable of its name, which is put back afterwards.
        """
        head = next((later for later in self._code[start:] if later.name == "FOR_ITER"), None)
        if head is None:
            return
        for index, instruction in enumerate(self._code[start:], start):
            put_back = index >= head.following[-1] and name in instruction.stores
            instruction.loads.discard(name)
            instruction.stores.discard(name)
            if put_back:
                return

    def _at(self, position: int) -> int:
        """Return the index of the instruction at a position."""
        while position not in self._index and position > 0:  # It may point into an instruction's cache.
            position -= 1
        return self._past_prefixes(self._index.get(position, 0))

    def _edges(self, here: int) -> list[list[int]]:
        """Return the instructions that may follow each one, as seen from the instruction `here`.

        An exception is followed only into a `try` that `here` is not in, and never out of a `with`.
        """
        around = set()
        handler = self._code[here].handler
        while handler is not None and handler not in around:
            around.add(handler)
            handler = next((later.handler for later in self._code[handler:] if later.name != "COPY"), None)
        edges = []
        for instruction in self._code:
            following = list(instruction.following)
            handler = instruction.handler
            if (
                handler is not None
                and handler not in around
                and self._code[handler + 1].name != "WITH_EXCEPT_START"
            ):
                following.append(handler)
            edges.append(following)
        return edges

    def _solve(self, here: int) -> list[frozenset[str]]:
        """Return the variables that are live before each instruction, as seen from the instruction `here`."""
        key = self._code[here].handler
        if key in self._solved:
            return self._solved[key]
        edges = self._edges(here)
        live: list[frozenset[str]] = [frozenset()] * len(self._code)
        changed = True
        while changed:
            changed = False
            for index in reversed(range(len(live))):
                instruction = self._code[index]
                after = [live[target] for target in edges[index]]
                now = after[0] if len(after) == 1 else frozenset().union(*after)
                if instruction.stores:
                    now -= instruction.stores
                if not instruction.loads <= now:
                    now |= instruction.loads
                if len(now) != len(live[index]):
                    live[index] = now
                    changed = True
        self._solved[key] = live
        return live
