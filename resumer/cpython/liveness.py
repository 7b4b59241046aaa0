"""Which variables may a piece of code still read? Worked out from its bytecode.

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
_STORES = tuple(
    f"{verb}_{where}" for verb in ("STORE", "DELETE") for where in ("FAST", "NAME", "GLOBAL", "DEREF")
)
_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD_NO_INTERRUPT"}
_AT_ONCE = ("<listcomp>", "<setcomp>", "<dictcomp>")
_ENDS = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}


@dataclass
class _Instruction:
    name: str
    loads: set[str] = field(default_factory=set)
    stores: set[str] = field(default_factory=set)
    following: list[int] = field(default_factory=list)
    """For FOR_ITER: the loop's body, then its exit."""
    handler: int | None = None


@functools.cache
def _listing(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


@functools.cache
def names_used(code: CodeType, *operations: str) -> frozenset[str]:
    """The names that these operations have in the code, and in all that is nested in it."""
    own = (each.argval for each in _listing(code) if each.opname in operations)
    nested = (names_used(each, *operations) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(own).union(*nested)


@functools.cache
def dotted_names(code: CodeType) -> frozenset[tuple[tuple[str, ...], bool]]:
    """Each name such as `a.b.c` in the code and in all that is nested in it, and whether it is assigned."""
    found = set()
    name: tuple[str, ...] = ()
    for each in _listing(code):
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR") and name:
            name = (*name, each.argval)
            is_assigned = not each.opname.startswith("LOAD")
            found.add((name, is_assigned))
            name = () if is_assigned else name
        elif each.opname.startswith((*_LOADS, "STORE_FAST_LOAD_FAST")):
            name = (each.argval[-1] if isinstance(each.argval, tuple) else each.argval,)
        elif each.opname not in ("EXTENDED_ARG", "COPY", "DUP_TOP"):
            name = ()
    nested = (dotted_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(found).union(*nested)


@functools.cache
def shared_variables(code: CodeType) -> frozenset[str]:
    """Those of its variables that the functions and classes defined in it may read at any time."""
    if code.co_name != "<module>":
        return frozenset({*code.co_cellvars, *code.co_freevars})
    nested = (each for each in code.co_consts if isinstance(each, CodeType) and each.co_name not in _AT_ONCE)
    return frozenset().union(*map(globals_read, nested))


@functools.cache
def reads_by_name(code: CodeType) -> bool:
    """Return whether the code may read any of its variables without saying which."""
    dynamic = {"eval", "exec", "globals" if code.co_name == "<module>" else "locals"}
    if not dynamic.isdisjoint(code.co_names) and not dynamic.isdisjoint(globals_read(code)):
        return True
    listed = [each for each in _listing(code) if each.opname not in ("PUSH_NULL", "PRECALL")]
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
        self._offsets = [each.offset for each in listed]
        self._index = {offset: index for index, offset in enumerate(self._offsets)}
        self._code = [self._decode(each, index) for index, each in enumerate(listed)]
        for index, instruction in enumerate(self._code):
            instruction.following = [
                self._past_prefixes(each) for each in instruction.following if each < len(listed)
            ]
            if instruction.name == "LOAD_FAST_AND_CLEAR":
                self._hide_comprehension_variable(index, listed[index].argval)
        for entry in getattr(dis.Bytecode(code), "exception_entries", ()):
            for offset in range(entry.start, entry.end, 2):
                if offset in self._index:
                    self._code[self._index[offset]].handler = self._index[entry.target]
        self._solved: dict[int | None, list[frozenset[str]]] = {}

    def live(self, position: int, *, at_end: bool = False) -> frozenset[str]:
        """The variables that are live once the instruction at this position is done.

        A `for` statement at the position goes into its body, and `at_end` may also leave.
        """
        here = self._at(position)
        live = self._solve(here)
        following = self._code[here].following
        if self._code[here].name == "FOR_ITER" and not at_end:
            following = following[:1]
        return frozenset().union(*(live[each] for each in following))

    def targets(self, position: int) -> set[str]:
        """What a `for` statement at this position assigns before its body begins."""
        found: set[str] = set()
        here = self._at(position)
        for each in self._code[here + 1 :] if self._code[here].name == "FOR_ITER" else ():
            if not each.name.startswith(("STORE_", "UNPACK_", "EXTENDED_ARG")):
                break
            found |= each.stores
        return found

    def _decode(self, each: dis.Instruction, index: int) -> _Instruction:
        name, value = each.opname, each.argval
        made = _Instruction(name)
        names = set(value) if isinstance(value, tuple) else {value} if isinstance(value, str) else set()
        if name == "STORE_FAST_LOAD_FAST":
            made.stores, made.loads = {value[0]}, {value[1]} - {value[0]}
        elif name.startswith(_STORES):
            made.stores = names
        elif name.startswith(_LOADS) and name != "LOAD_FAST_AND_CLEAR":
            made.loads = names
        elif isinstance(value, CodeType) and value.co_name.startswith("<"):  # a comprehension or a lambda
            made.loads = set(globals_read(value))
        if name not in _JUMPS | _ENDS:
            made.following.append(index + 1)
        if each.opcode in dis.hasjrel + dis.hasjabs and name != "SETUP_WITH":
            made.following.append(self._index[value])
        return made

    def _past_prefixes(self, index: int) -> int:
        while self._code[index].name == "EXTENDED_ARG":
            index += 1
        return index

    def _hide_comprehension_variable(self, start: int, name: str) -> None:
        """From Python 3.12 on it shares a slot with any outer variable of its name, which is put back afterwards."""
        head = next((each for each in self._code[start:] if each.name == "FOR_ITER"), None)
        for index in range(start, len(self._code)) if head else ():
            instruction = self._code[index]
            put_back = head is not None and index >= head.following[-1] and name in instruction.stores
            instruction.loads.discard(name)
            instruction.stores.discard(name)
            if put_back:
                return

    def _at(self, position: int) -> int:
        while position not in self._index and position > 0:  # It may point into an instruction's cache.
            position -= 1
        return self._past_prefixes(self._index.get(position, 0))

    def _edges(self, here: int) -> list[list[int]]:
        """An exception is followed only into a `try` that the position is not in, and never out of a `with`."""
        around, handler = set(), self._code[here].handler
        while handler is not None and handler not in around:
            around.add(handler)
            handler = next((each.handler for each in self._code[handler:] if each.name != "COPY"), None)
        edges = []
        for each in self._code:
            following = list(each.following)
            if each.handler is not None and each.handler not in around:
                following += [each.handler] * (self._code[each.handler + 1].name != "WITH_EXCEPT_START")
            edges.append(following)
        return edges

    def _solve(self, here: int) -> list[frozenset[str]]:
        """What is live before each instruction."""
        key = self._code[here].handler
        if key not in self._solved:
            edges = self._edges(here)
            loads = [each.loads for each in self._code]
            live: list[frozenset[str]] = [frozenset()] * len(self._code)
            changed = True
            while changed:
                changed = False
                for index in reversed(range(len(live))):
                    after = [live[each] for each in edges[index]]
                    now = after[0] if len(after) == 1 else frozenset().union(*after)
                    if stores := self._code[index].stores:
                        now -= stores
                    if not loads[index] <= now:
                        now |= loads[index]
                    if len(now) != len(live[index]):
                        live[index], changed = now, True
            self._solved[key] = live
        return self._solved[key]
