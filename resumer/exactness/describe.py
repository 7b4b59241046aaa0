"""Describe the script's live variables and all that they lead to, as one digest per name.

The walk is breadth first and has a budget, so what it leaves out is what lies deepest.
"""

from __future__ import annotations

import functools
import os
import types
from collections import deque
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from resumer.exactness import frames, liveness, parts, scope, source
from resumer.exactness.digests import SCALARS, Digests
from resumer.exactness.scope import UNBOUND, Scope

MAX_NAMES = 3000
DETAILED_NAMES = 1000
"""Beyond this many, the plain attributes of a library's object share the object's digest."""

MAX_SCALARS = 8000
"""How many items of large containers are compared one by one, in all."""

# The lowest two bits of a digest
WALL_CLOCK, MAYBE_CLOCK, FLAGS = 1, 2, 3


@dataclass(frozen=True)
class Root:
    """A variable from which the walk starts."""

    name: str
    scope: str
    """The function or module that it belongs to."""
    where: Callable[[], str]
    code: types.CodeType | None = None
    """Of its function. None for a global."""
    surely_read: bool = True
    """False if it is read before it is assigned only after a `for` statement that had no iteration."""


class Entry(NamedTuple):
    digest: int
    name: str
    root: Root
    kind: str
    """value, unbound, iterator or stateful: which of these decides the advice."""
    covered: bool
    """Whether resumer restores it, so that a change during training is no cause for a warning."""
    defined: tuple[str, str] | None = None
    """The script's file whose class has this attribute, and the attribute."""


@dataclass
class Description:
    entries: dict[int, Entry] = field(default_factory=dict)
    """By the digest of the scope and name."""
    complete: bool = True


@dataclass(frozen=True)
class Known:
    """What the rest of resumer knows of the script's objects."""

    covered: Container[int]
    """The ids of objects that a resume restores with all that they hold."""
    models: Container[int]
    """The ids of tracked modules. Their weights and buffers are checked as they are read."""
    variables: Container[tuple[types.CodeType | None, str]]
    """The tracked variables, by their function's code, or None for a global."""
    attributes: Container[tuple[int, str]]
    """The tracked attributes, by the id of the object that has them."""
    more: Mapping[str, object]
    """Objects to describe even if no variable leads to them."""


def describe(
    known: Known, digests: Digests, *, at_end: bool, only: Container[int] | None = None
) -> Description:
    """`at_end`: the loop may be over. `only`: the keys of the description that this one will be compared with."""
    return _Walk(known, digests, only).run([Scope(frame) for frame in frames.script_frames()], at_end)


class _Item(NamedTuple):
    value: Any
    name: str
    root: Root
    covered: bool
    in_model: bool = False
    defined: tuple[str, str] | None = None


class _Walk:
    def __init__(self, known: Known, digests: Digests, only: Container[int] | None) -> None:
        self.known, self.digests, self.only = known, digests, only
        self.found = Description()
        self.todo: deque[_Item] = deque()
        self.seen: dict[int, tuple[int, object]] = {}
        """The key under which each object was first met. It holds the object, so that its id stays its own."""
        self.roots: set[tuple[str, str]] = set()
        self.followed: set[object] = set()
        self.scopes: list[Scope] = []
        self.scalars_left = MAX_SCALARS
        self.assigned: frozenset[str] = frozenset()
        """The attributes that the script assigns, on whatever object."""

    def run(self, scopes: list[Scope], at_end: bool) -> Description:
        self.scopes = scopes
        self.assigned = frozenset().union(*(_assigned_in(each.code.co_filename) for each in scopes))
        for each in scopes:
            surely = each.live(at_end=at_end, loops_run=True)
            for name in sorted(each.live(at_end=at_end)):
                self.variable(each, name, name in surely)
        place = frames.where(scopes[0].code.co_filename, scopes[0].line) if scopes else ""
        for name, value in self.known.more.items():
            self.start(Root(name, "", lambda: place), value)
        while self.todo and len(self.found.entries) < MAX_NAMES:
            self.visit(self.todo.popleft())
        self.found.complete = not self.todo
        return self.found

    # Variables

    def variable(self, of: Scope, name: str, surely_read: bool = True) -> None:
        if name not in of.own:
            self.global_variable(of.globals, name, of.code.co_filename, surely_read)
        elif not scope.is_clock(name, value := of.value(name), of.code.co_filename):
            where = functools.partial(_where, of.code, of.position, of.line, name)
            root = Root(name, of.code.co_name, where, of.code, surely_read)
            self.start(root, value)

    def global_variable(
        self, namespace: dict[str, Any], name: str, file: str, surely_read: bool = True
    ) -> None:
        value = namespace.get(name, UNBOUND)
        if not name.startswith("__") and not scope.is_clock(name, value, file):
            module = next(
                (each for each in self.scopes if each.is_module and each.globals is namespace), None
            )
            where = (
                functools.partial(_where, module.code, module.position, module.line, name)
                if module
                else lambda: os.path.basename(file)
            )
            root = Root(name, str(namespace.get("__name__")), where, None, surely_read)
            self.start(root, value)

    def start(self, root: Root, value: object) -> None:
        if (root.scope, root.name) not in self.roots:
            self.roots.add((root.scope, root.name))
            if self.only is None or self.key(root, root.name) in self.only:
                self.todo.append(_Item(value, root.name, root, False))

    def function(self, function: types.FunctionType, item: _Item) -> None:
        """The variables that it reads. A frame's own analysis has those of a function that it calls by name."""
        code, by_name = function.__code__, item.name == item.root.name
        if not frames.is_script_module(function.__globals__.get("__name__"), code.co_filename):
            return
        if (function, by_name) in self.followed:
            return
        self.followed.add((function, by_name))
        homes = [each for each in self.scopes if each.defines(function)]
        done = {each.is_module for each in homes if by_name and each.functions.get(item.name) is function}
        targets = {name for each in homes for name in each.flow.targets(each.position)}
        for name in () if True in done else sorted(liveness.globals_read(code) - targets):
            if name in function.__globals__:
                self.global_variable(function.__globals__, name, code.co_filename)
        outer = next((each for each in homes if not each.is_module), None)
        for name, cell in (
            () if False in done else zip(code.co_freevars, function.__closure__ or (), strict=True)
        ):
            if outer and name not in targets:
                self.variable(outer, name)
            elif not outer and name != "__class__":
                self.child(item, f"{item.name}.{name}", _content(cell))
        for number, default in enumerate(function.__defaults__ or ()):
            if type(default) not in SCALARS:
                self.child(item, f"{item.name}.__defaults__[{number}]", default)

    # Values

    def key(self, root: Root, name: str) -> int:
        return self.digests.of_text(f"{root.scope} {name}") & ~FLAGS

    def record(self, item: _Item, digest: int, kind: str = "value") -> int:
        key = self.key(item.root, item.name)
        flags = WALL_CLOCK * scope.is_wall_clock(item.value) or MAYBE_CLOCK * scope.may_be_monotonic_clock(
            item.value
        )
        self.found.entries[key] = Entry(
            digest & ~FLAGS | flags, item.name, item.root, kind, item.covered, item.defined
        )
        return key

    def child(self, item: _Item, name: str, value: object, defined: tuple[str, str] | None = None) -> None:
        self.todo.append(_Item(value, name, item.root, item.covered, item.in_model, defined or item.defined))

    def visit(self, item: _Item) -> None:
        value, cls = item.value, type(item.value)
        if value is UNBOUND:
            self.record(item, 0, "unbound")
            return
        tracked_variable = (item.root.code, item.name) in self.known.variables
        if tracked_variable or (id(value) in self.known.covered and cls not in SCALARS):
            item = item._replace(covered=True)
        if (digest := self.digests.of(value)) is not None:
            self.record(item, digest)
        elif cls is types.FunctionType:
            code = (function := parts.unwrapped(value)).__code__
            self.record(
                item,
                self.digests.of_scalars(
                    [code.co_code, *(each for each in code.co_consts if type(each) in SCALARS)]
                ),
            )
            self.function(function, item)
        elif cls is types.MethodType:
            self.child(item, item.name, value.__self__)
        elif cls is functools.partial:
            self.child(item, item.name, (value.func, value.args, value.keywords))
        elif id(value) in self.seen:
            self.record(item, self.seen[id(value)][0])  # A resume has to keep two names for one object so.
        elif issubclass(cls, (type, types.ModuleType)):
            self.namespace(item)
        else:
            if cls not in (tuple, frozenset):  # Whether equal ones are the same object is chance.
                self.seen[id(value)] = self.key(item.root, item.name), value
            self.composite(item, parts.kind_of(cls))

    def namespace(self, item: _Item) -> None:
        """A class or module of the script's may be used to hold state."""
        value = item.value
        self.record(item, 0)
        is_class = issubclass(type(value), type)
        found = dict(type.__dict__["__dict__"].__get__(value) if is_class else vars(value))
        ours = (
            parts.kind_of(value).script_file
            if is_class
            else frames.is_script_module(found.get("__name__"), found.get("__file__"))
        )
        if ours and value not in self.followed:
            self.followed.add(value)
            for name, member in found.items():
                if not name.startswith("_") and not callable(member) and not hasattr(type(member), "__get__"):
                    if is_class:
                        self.child(item, f"{item.name}.{name}", member)
                    elif type(member) is not types.ModuleType:
                        self.global_variable(vars(value), name, found.get("__file__") or "")

    def composite(self, item: _Item, kind: parts.Kind) -> None:
        value, cls = item.value, type(item.value)
        summary: list[Any] = [cls.__qualname__]
        label = "stateful" if hasattr(cls, "load_state_dict") else "value"
        if hasattr(cls, "__next__") and not kind.script_file and not kind.harmless:
            state = parts.iterator_state(value)
            summary.append(str(state[0]) if state else os.urandom(8))  # An unknown position matches nothing.
            self.contents(item, enumerate(state[1] if state else ()), summary)
            label = "iterator"
        elif not kind.harmless:
            self.container(item, summary)
        if kind.script_file or not kind.harmless or issubclass(cls, torch.nn.Module):
            self.attributes(item, kind, summary)
        if kind.script_file and cls not in self.followed:
            self.child(item, f"{item.name}.__class__", cls)
            for method in kind.methods:
                self.function(method, item._replace(name=f"{item.name}.{method.__name__}"))
        self.record(item, 0 if kind.harmless else self.digests.of_scalars(summary), label)

    def container(self, item: _Item, summary: list[Any]) -> None:
        value = item.value
        length, pairs = parts.items(value) or (None, [])
        if issubclass(type(value), (set, frozenset)):
            length = (set if issubclass(type(value), set) else frozenset).__len__(value)
        if length is None:
            return
        summary.append(length)
        # A small dict's items have names of their own, and may be clocks.
        by_name = length <= parts.ALL_ITEMS and issubclass(type(value), dict)
        if (
            not by_name
            and (everything := parts.scalars(value, max(self.scalars_left, parts.ALL_ITEMS))) is not None
        ):
            self.scalars_left -= len(everything)
            summary += (0 if scope.is_wall_clock(each) else each for each in everything)
        else:
            self.contents(item, pairs, summary)

    def contents(self, item: _Item, pairs: Iterable[tuple[Any, Any]], summary: list[Any]) -> None:
        for number, (key, value) in enumerate(pairs):
            # A name is shown to the user, and a key may be anybody's text.
            plain = type(key) is int or (
                type(key) is str and len(key) <= 24 and key.replace(".", "_").isidentifier()
            )
            summary.append(key if type(key) in SCALARS else None)
            self.child(item, f"{item.name}[{key!r}]" if plain else f"{item.name}[#{number}]", value)

    def attributes(self, item: _Item, kind: parts.Kind, summary: list[Any]) -> None:
        value, file = item.value, kind.script_file
        found, is_module = parts.fields(value, kind), issubclass(type(value), torch.nn.Module)
        if is_module:
            item = item._replace(in_model=item.in_model or id(value) in self.known.models)
            self.module(item, found)
        if issubclass(type(value), torch.optim.Optimizer) and item.covered:
            found = {
                name: each
                for name, each in found.items()
                if name in kind.assigned - {"state", "param_groups"}
            }
        folded = not file and len(self.found.entries) > DETAILED_NAMES
        assigned, names = self.assigned | _assigned_in(file) if file else self.assigned, []
        for name, each in parts.attributes(found, kind, is_module, assigned):
            if (name == "training" and item.in_model) or (file and scope.is_clock(f".{name}", each, file)):
                continue
            if file or name[:1] != "_":
                names.append(name)
            if folded and type(each) in SCALARS:
                summary.append(each)
            else:
                owner = item._replace(covered=True) if (id(value), name) in self.known.attributes else item
                self.child(owner, f"{item.name}.{name}", each, (file, name) if file else None)
        summary += sorted(names)
        if self.only is not None:  # An attribute that training had added is missing after the restore.
            for name in sorted((assigned | kind.assigned).difference(found, *_children_of(found, is_module))):
                if self.key(item.root, f"{item.name}.{name}") in self.only:
                    self.child(item, f"{item.name}.{name}", UNBOUND, (file, name) if file else None)

    def module(self, item: _Item, found: dict[str, Any]) -> None:
        unsaved = found.get("_non_persistent_buffers_set", ())
        for group in ("_modules", "_parameters", "_buffers"):
            for name, each in found.get(group, {}).items():
                if group == "_modules" or not item.in_model or name in unsaved:
                    self.child(item, f"{item.name}.{name}", each)


@functools.cache
def _assigned_in(file: str) -> frozenset[str]:
    return frozenset(name[1:] for name in source.read(file).assigned)


def _children_of(found: dict[str, Any], is_module: bool) -> list[Iterable[str]]:
    return [found.get(group, ()) for group in ("_modules", "_parameters", "_buffers") if is_module]


def where_defined(entry: Entry) -> str:
    """The file and line to show for an entry."""
    if entry.defined and (line := source.read(entry.defined[0]).assigned.get(f".{entry.defined[1]}")):
        return frames.where(entry.defined[0], line)
    return entry.root.where()


def _where(code: types.CodeType, position: int, line: int, name: str) -> str:
    return frames.where(code.co_filename, liveness.flow_of(code).line_of(name, position) or line)


def _content(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return UNBOUND
