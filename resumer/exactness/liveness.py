"""Which variables may a piece of code still read, and which does a loop carry? Worked out from its bytecode.

A variable is *live* at a point if some path from there reads it before assigning it. A loop *carries* a variable
if it assigns it, and it is live at the start of the loop's body.
"""

from __future__ import annotations

import dis
import functools
from collections.abc import Mapping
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
_ENDS = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}

Indirect = frozenset[tuple[str, frozenset[str]]]
"""For each variable that holds a function: the variables that a call of it reads."""


@dataclass
class _Instruction:
    name: str
    line: int | None
    loads: set[str] = field(default_factory=set)
    stores: set[str] = field(default_factory=set)
    following: list[int] = field(default_factory=list)
    """For FOR_ITER: the loop's body, then its exit."""
    handler: int | None = None


@functools.cache
def names_used(code: CodeType, *operations: str) -> frozenset[str]:
    """The names that these operations have in the code, and in all that is nested in it."""
    own = (each.argval for each in dis.get_instructions(code) if each.opname in operations)
    nested = (names_used(each, *operations) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(own).union(*nested)


def globals_read(code: CodeType) -> frozenset[str]:
    return names_used(code, "LOAD_GLOBAL", "LOAD_NAME")


@functools.cache
def flow_of(code: CodeType) -> Flow:
    return Flow(code)


class Flow:
    """The control flow of one function or module. A position is a frame's `f_lasti`."""

    def __init__(self, code: CodeType) -> None:
        listed = list(dis.get_instructions(code))
        self._offsets = [each.offset for each in listed]
        self._index = {offset: index for index, offset in enumerate(self._offsets)}
        lines = dict(dis.findlinestarts(code))
        self._code: list[_Instruction] = []
        for index, each in enumerate(listed):
            line = lines.get(each.offset) or (self._code[-1].line if self._code else None)
            self._code.append(self._decode(each, index, line))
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
        self._solved: dict[tuple[object, ...], list[frozenset[str]]] = {}

    def live(
        self,
        position: int,
        indirect: Indirect = frozenset(),
        *,
        at_end: bool = False,
        loops_run: bool = False,
    ) -> frozenset[str]:
        """The variables that are live once the instruction at this position is done.

        A `for` statement at the position goes into its body, and `at_end` may also leave. With `loops_run`, every
        other `for` statement is taken to have at least one iteration.
        """
        here = self._at(position)
        live, following = self._solve(here, indirect, loops_run), self._code[here].following
        if self._code[here].name == "FOR_ITER" and not at_end:
            following = following[:1]
        return frozenset().union(*(live[each] for each in following))

    def carried(
        self, position: int, indirect: Indirect = frozenset(), *, or_read_later: bool = False
    ) -> dict[str, int | None]:
        """What the `for` statements around the position carry, each with a line that assigns it.

        `or_read_later` adds what they assign and only the code after them reads.
        """
        here = self._at(position)
        found: dict[str, int | None] = {}
        live = self._solve(here, indirect, not or_read_later)
        for head in self._loops_around(here):
            body, after = self._code[head].following
            wanted = live[body] | (live[after] | self.live(position, indirect) if or_read_later else set())
            for index in sorted(self._body(head)):
                for name in self._code[index].stores & wanted:
                    found.setdefault(name, self._code[index].line)
        return found

    def loop_lines(self, position: int) -> set[int | None]:
        """The lines of the `for` statements around the position."""
        return {
            self._code[index].line
            for head in self._loops_around(self._at(position))
            for index in self._body(head)
        }

    def targets(self, position: int) -> set[str]:
        """What a `for` statement at this position assigns before its body begins."""
        found: set[str] = set()
        here = self._at(position)
        for each in self._code[here + 1 :] if self._code[here].name == "FOR_ITER" else ():
            if not each.name.startswith(("STORE_", "UNPACK_", "EXTENDED_ARG")):
                break
            found |= each.stores
        return found

    def line_of(self, name: str, position: int) -> int | None:
        """Where the variable is assigned: in a loop around the position, if it is there."""
        inside = (
            index for head in self._loops_around(self._at(position)) for index in sorted(self._body(head))
        )
        lines = (
            self._code[i].line for i in (*inside, *range(len(self._code))) if name in self._code[i].stores
        )
        return next(lines, None)

    def _decode(self, each: dis.Instruction, index: int, line: int | None) -> _Instruction:
        name, value = each.opname, each.argval
        made = _Instruction(name, line)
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

    def _edges(self, here: int, loops_run: bool) -> list[list[int]]:
        """An exception is followed only into a `try` that the position is not in, and never out of a `with`."""
        around, handler = set(), self._code[here].handler
        while handler is not None and handler not in around:
            around.add(handler)
            handler = next((each.handler for each in self._code[handler:] if each.name != "COPY"), None)
        edges = []
        for each in self._code:
            following = list(each.following)
            if loops_run and each.name == "GET_ITER" and self._code[following[0]].name == "FOR_ITER":
                following = self._code[following[0]].following[:1]
            if each.handler is not None and each.handler not in around:
                following += [each.handler] * (self._code[each.handler + 1].name != "WITH_EXCEPT_START")
            edges.append(following)
        return edges

    def _solve(self, here: int, indirect: Indirect, loops_run: bool) -> list[frozenset[str]]:
        """What is live before each instruction."""
        key = (self._code[here].handler, indirect, loops_run)
        if key not in self._solved:
            edges, through = self._edges(here, loops_run), dict(indirect)
            loads = [_with_indirect(each.loads, through) for each in self._code]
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

    @functools.cache  # noqa: B019  A flow lives as long as the process.
    def _loops_around(self, here: int) -> list[int]:
        """Innermost first."""
        heads = (index for index in range(here, -1, -1) if self._code[index].name == "FOR_ITER")
        return [head for head in heads if head == here or here in self._body(head)]

    @functools.cache  # noqa: B019
    def _body(self, head: int) -> frozenset[int]:
        """Not a range: from Python 3.12 on, exception handlers lie at the end of the code."""
        start, end = self._code[head].following
        inside = set(range(start, end))
        handlers = {self._code[each].handler for each in inside} - {self._code[head].handler}
        todo = [each for each in handlers if each is not None and each >= end]
        first_cold = min(todo, default=0)
        while todo:
            if (index := todo.pop()) >= first_cold and index not in inside:
                inside.add(index)
                todo += self._code[index].following
        return frozenset(inside)


def _with_indirect(names: set[str], through: Mapping[str, frozenset[str]]) -> frozenset[str]:
    found, todo = set(names), list(names)
    while todo:
        new = through.get(todo.pop(), frozenset()) - found
        found |= new
        todo += new
    return frozenset(found)
