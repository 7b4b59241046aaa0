"""Walk a script's objects, and record the path to each and what it holds at that moment."""

from __future__ import annotations

import collections
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from resumer.cpython import frames
from resumer.snapshot import contents, digests, kinds
from resumer.snapshot.contents import Scope
from resumer.snapshot.kinds import Kind

BULK_ITEMS = 2000
"""A larger container is not looked into. It has one digest, and is stored whole if that changes."""
MANY_NODES = 100_000
BULK_ITEMS_THEN = 16
"""Takes the place of BULK_ITEMS once the walk has found MANY_NODES objects."""
UNORDERED = "{...}"
"""The step to a member of a set, which cannot be taken again."""
_LOOKED_INTO = (Kind.OBJECT, Kind.TUPLE, Kind.LINK, Kind.ARRAY, Kind.NAMESPACE)


class Node:
    """One object as the walk found it. In `attributes` and `items`, nodes stand for all but atoms."""

    __slots__ = (
        "attributes",
        "bulk",
        "children",
        "closed",
        "cls",
        "digest",
        "get",
        "ids",
        "items",
        "kind",
        "parent",
        "step",
    )

    def __init__(self, value: Any, parent: Node | None, step: str) -> None:
        self.cls: Any = type(value)
        self.kind = Kind.OBJECT if issubclass(self.cls, Scope) else kinds.of_class(self.cls).kind
        self.parent = parent
        self.step = step
        self.get: Callable[[], Any] = lambda: value
        """Returns the object, or None once it is gone. What takes much memory must not be kept alive from here."""
        if issubclass(self.cls, (torch.Tensor, np.ndarray, torch.nn.Module)):
            self.get = weakref.ref(value)
        self.attributes: dict[str, Any] = {}
        self.items: list[Any] = []
        self.children: dict[str, Node] = {}
        self.bulk: int | None = None
        """The length of a container that is not looked into."""
        self.ids: Any = None
        """The ids of the items, if it is a list."""
        self.digest: int | None = None
        self.closed: Sequence[Any] = ()
        """The objects in such a container that its digest says nothing about."""

    def below(self, stop: Callable[[Node], bool]) -> set[Node]:
        """Return this node, and all that it leads to without passing a node at which to stop."""
        reached = {self}
        layer = {self}
        while layer:
            children = itertools.chain.from_iterable(node.children.values() for node in layer)
            layer = {child for child in children if not stop(child)} - reached
            reached |= layer
        return reached

    @property
    def path(self) -> list[str]:
        """The root's name, and then each step to this object, such as `.layers` or `[0]`."""
        steps = []
        node: Node | None = self
        while node:
            steps.append(node.step)
            node = node.parent
        return steps[::-1]

    def named_parts(self) -> list[tuple[Any, Any]]:
        """Return its attributes with their names, and if it is a dict its values with their keys."""
        pairs = list(self.attributes.items())
        if issubclass(self.cls, dict):
            pairs += zip(self.items[::2], self.items[1::2], strict=True)
        return pairs


def name_of(path: Sequence[str]) -> str:
    """Return a path as the script would write it."""
    steps = path[1:] if path[0].endswith(" ") and len(path) > 1 else path
    text = "".join(steps).lstrip(".")
    for part in ("_modules:", "_parameters:", "_buffers:"):
        text = text.replace(part, "")
    return text


def is_atom(value: object) -> bool:
    """Return whether a value never changes and has no identity that matters, as a number or a text."""
    return type(value) in kinds.PLAIN or kinds.of_class(type(value)).kind is Kind.ATOM


def steps_to_items(value: Any, items: list[Any]) -> Iterator[str]:
    """Return the step from a container to each of its items, which are as `contents.items` gives them."""
    container = kinds.of(value).container
    if container in (set, frozenset):
        return (UNORDERED for _ in items)
    if container not in kinds.DICTS:
        return (f"[{index}]" for index in range(len(items)))
    return (_step_in_dict(items, index) for index in range(len(items)))


def _step_in_dict(items: list[Any], index: int) -> str:
    key = items[index - index % 2]
    plain = type(key) is int or (type(key) is str and len(key) <= 60)
    return f"[{key!r}]" if plain and index % 2 else f"[#{index}]"


class ObjectGraph:
    """All objects that some roots lead to, nearest first."""

    def __init__(
        self, is_ignored: Callable[[Node], bool] = lambda _: False, *, with_globals: bool = True
    ) -> None:
        self.roots: dict[str, Node] = {}
        self.nodes: list[Node] = []
        self._by_id: dict[int, Node] = {}
        self._is_ignored = is_ignored
        self._with_globals = with_globals
        self._todo: collections.deque[tuple[Node, Any]] = collections.deque()
        self._members: list[tuple[Node, int, Any]] = []
        self.namespaces: set[int] = set()
        """The ids of the global namespaces that have a root."""

    def node_of(self, value: object) -> Node | None:
        node = self._by_id.get(id(value))
        return node if node and node.get() is value else None

    def among(self, ids: Mapping[int, object]) -> list[Node]:
        """Return the nodes of those of these objects that have one. `ids` has the objects by their ids."""
        nodes = (self.node_of(ids[key]) for key in ids.keys() & self._by_id.keys())
        return [node for node in nodes if node]

    def find(self, path: Sequence[str]) -> Node | None:
        """Return the node at a path. Any way to it will do, and not only the one that the walk took."""
        node = self.roots.get(path[0])
        for step in path[1:]:
            node = node and node.children.get(step)
        return node

    def add(self, roots: Mapping[str, object]) -> None:
        """Add these objects as roots, and all that they lead to."""
        for name, value in roots.items():
            if not is_atom(value):
                self.roots[name] = self._node(value, None, name)
        while self._todo or self._members:
            while self._todo:
                self._visit(*self._todo.popleft())
            members = self._members
            self._members = []
            for node, position, member in members:  # Last, as any other way to them is better.
                node.items[position] = self._node(member, node, UNORDERED)

    def add_from_generators(self) -> None:
        """Add the variables of the script's generators as roots. Nothing else may lead to one's loader."""
        for node in self.nodes:  # It grows meanwhile.
            frame = node.get().gi_frame if node.cls is types.GeneratorType else None
            if frame and node.kind is not Kind.NOT_SAVED and frames.is_script(frame):
                variables = frames.variables(frame).items()
                new = {name: value for name, value in variables if not self.node_of(value)}
                self.add({f".{name_of(node.path)}.{name}": value for name, value in new.items()})

    def _node(self, value: Any, parent: Node | None, step: str) -> Node:
        """Return the object's node. A new one is queued to be looked into."""
        node = self.node_of(value)
        if node is None:
            node = self._by_id[id(value)] = Node(value, parent, step)
            self.nodes.append(node)
            if self._is_ignored(node):
                node.kind = Kind.NOT_SAVED
            if node.kind in _LOOKED_INTO:
                self._todo.append((node, value))
        if parent and step != UNORDERED:
            parent.children[step] = node
        return node

    def _visit(self, node: Node, value: Any) -> None:
        """Record an object's attributes and items."""
        for name, part in list(contents.attributes(value).items()):
            node.attributes[name] = part if is_atom(part) else self._node(part, node, f".{name}")
        if self._with_globals:
            self._reach_globals(node, value)
        length = value.size if node.cls is np.ndarray and value.dtype == object else contents.length(value)
        if length > (BULK_ITEMS if len(self.nodes) < MANY_NODES else BULK_ITEMS_THEN):
            node.bulk = length
            if node.cls is list and self._with_globals and type(value[0]) not in (int, float):
                node.ids = np.fromiter(map(id, value), np.uint64)  # A list of numbers is small to store.
            return
        node.items = items = contents.items(value) if length else []
        for position, (step, item) in enumerate(zip(steps_to_items(value, items), items, strict=True)):
            if is_atom(item):
                continue
            if step == UNORDERED:
                self._members.append((node, position, item))
            else:
                items[position] = self._node(item, node, step)

    def _reach_globals(self, node: Node, value: Any) -> None:
        """Add the class and the module that an object comes from. If they are the script's, they may hold state."""
        namespace = None
        if node.cls is types.FunctionType:
            namespace = value.__globals__
        elif issubclass(node.cls, types.ModuleType):
            namespace = vars(value)
        elif node.cls is not Scope and node.kind is not Kind.NAMESPACE and kinds.of(value).of_script:
            self._node(node.cls, node, ".__class__")
            namespace = getattr(sys.modules.get(node.cls.__module__), "__dict__", None)
        if namespace is None or id(namespace) in self.namespaces:
            return
        self.namespaces.add(id(namespace))
        name = namespace.get("__name__")
        if frames.is_script_module(name, namespace.get("__file__")) and f"{name} " not in self.roots:
            self.roots[f"{name} "] = self._node(Scope(f"{name} ", namespace), None, f"{name} ")


def digest_of(node: Node, value: Any) -> int | None:
    """Return the digest of an object that is not compared part by part, else None. It sets `node.closed` too."""
    if node.bulk is not None:
        closed: list[Any] = []
        digest = digests.of_items(value, closed)
        node.closed = closed
        return digest
    if node.kind is Kind.ARRAY:
        return None if digests.is_constant(value) else digests.of_array(value)
    if node.cls is types.GeneratorType:
        return int(kinds.is_finished_generator(value))
    return digests.of_native(value) if node.kind is Kind.NATIVE else None
