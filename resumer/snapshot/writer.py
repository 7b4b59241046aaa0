"""Write values as the columns and blocks that `checkpoint/format/columns.py` describes."""

from __future__ import annotations

import collections
import itertools
import math
import operator
import pathlib
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from resumer.checkpoint.format.trees import State
from resumer.cpython import sets
from resumer.errors import InputError
from resumer.patches import ddp
from resumer.snapshot import contents, digests, kinds, recipes, redaction, shared_memory, unseen
from resumer.snapshot.graph import ObjectGraph
from resumer.snapshot.kinds import Kind

_PACKED_ITEMS = 16
"""From this many on, numbers and small arrays are packed into one array."""
_SMALL_BYTES = 256 * 1024
_MOST_FIELDS = 32
DDP_OPTIONS = "<options>"
"""Among the attributes of a DDP wrapper that the loop has made: how it was made."""


class TooLarge(Exception):
    """The writer's budget is used up."""


@dataclass(frozen=True)
class Known:
    """What a restore can find without its being stored."""

    graph: ObjectGraph
    """The objects that the script had at the loop's entry."""
    replaced: Collection[int] = ()
    """The ids of objects in the graph that have changed, and cannot be changed back in place."""
    owned: Collection[int] = ()
    """The ids of tensors whose elements are stored under a tracked name."""
    places: Mapping[int, tuple[Any, list[str]]] = field(default_factory=dict)
    """Newer objects by their ids, with the paths that they had when the pass began."""
    markers: Mapping[str, str] = field(default_factory=dict)
    """Text that must not be stored as it is, and what stands for it."""
    by_place: Collection[int] = ()
    """The ids of those in `places` that another table restores, so that their place is enough."""


class TableWriter:
    """Writes one table of objects. Its arrays go into `state`, under names that begin with `name`."""

    def __init__(self, state: State, name: str, known: Known, *, copies: bool = False) -> None:
        """Begin an empty table. With `copies` it stores copies of arrays, so that it can outlast the step."""
        self._copies = copies
        self._state = state
        self._name = name
        self._known = known
        self.markers = known.markers
        self.budget = math.inf
        """How many more values it takes. 64 bytes of an array count as one."""
        self.blocks: list[dict[str, Any]] = []
        self.stored_whole: set[int] = set()
        """The ids of the objects of the graph that were stored by value, and so need no entries."""
        self.lost: list[tuple[str, Any, bool]] = []
        """What could not be stored: the name of the value that it is in, itself, and whether it has a place."""
        self.sizes: collections.Counter[str] = collections.Counter()
        """Roughly how many bytes the containers under each label take. Tracked objects do not count."""
        self._numbers: dict[int, int] = {}
        """The number of each object in the table, by its id."""
        self._new_sets: list[Any] = []
        self._alive: list[object] = []
        """Keeps the numbered objects alive, so that no other object gets one of their ids."""
        self._todo: collections.deque[tuple[dict[str, Any], list[Any]]] = collections.deque()
        self._views = shared_memory.Bases(known.graph)
        self._label = ""
        self._whole = False

    def write(self, label: str, values: list[Any], *, whole: bool = False) -> Any:
        """Store the values, and return their column. If that fails, the table takes back their blocks.

        With `whole`, objects of the graph are stored too, for a reader that has none.
        """
        self._label = label
        self._whole = whole
        blocks = len(self.blocks)
        numbers = len(self._numbers)
        try:
            column = self._column(values)
            while self._todo:
                self._add_contents(*self._todo.popleft())
        except (TooLarge, RecursionError, RuntimeError):  # Another thread may be changing a container.
            del self.blocks[blocks:]
            while len(self._numbers) > numbers:
                self.stored_whole.discard(self._numbers.popitem()[0])
            self._todo.clear()
            raise
        return column

    def has(self, value: object) -> bool:
        return id(value) in self._numbers

    def array(self, value: Any, label: str | None = None) -> Any:
        """Store a tensor or array, and return its tree."""
        if label is None and not self._whole:
            self.sizes[self._label] += digests.size_of(value)
        if self._copies:
            self._spend(digests.size_of(value) // 64)
            value = value.copy() if isinstance(value, np.ndarray) else value.detach().clone()
        return self._state.encode(value, f"{self._name}/{label or self._label}")

    def set_layouts(self, changed: Iterable[Any]) -> Any:
        """Return a column that has each stored set with its layout. `changed` are objects whose items were stored."""
        self.budget = math.inf
        stored = [members for members in self._new_sets if id(members) in self._numbers]
        stored += [container for container in changed if isinstance(container, set)]
        steady = filter(_has_steady_order, stored)
        return self.write("sets", [(members, sets.layout(members)) for members in steady])

    def _spend(self, count: int) -> None:
        self.budget -= count
        if self.budget < 0:
            raise TooLarge

    # Columns

    def _column(self, values: list[Any]) -> Any:
        self._spend(len(values))
        classes = set(map(type, values))
        is_plain = classes <= kinds.PLAIN and (len(values) < _PACKED_ITEMS or float not in classes)
        texts = (value for value in values if type(value) is str)
        if is_plain and not (str in classes and self._has_marked(texts)):
            return self._integers(values) if classes == {int} else list(values)
        if len(classes) == 1:
            return self._of_one_class(values)
        return self._grouped(values, map(type, values), self._of_one_class)

    def _grouped(self, values: list[Any], keys: Iterable[Any], write: Callable[[list[Any]], Any]) -> Any:
        """Write the values that have the same key together."""
        numbers: dict[Any, int] = collections.defaultdict(itertools.count().__next__)
        order = list(map(numbers.__getitem__, keys))
        if len(numbers) == 1:
            return write(values)
        groups: list[list[Any]] = [[] for _ in numbers]
        for number, value in zip(order, values, strict=True):
            groups[number].append(value)
        return {"mixed": [self._integers(order), [write(group) for group in groups]]}

    def _integers(self, values: list[int]) -> Any:
        if len(values) < 16 * _PACKED_ITEMS:
            return list(values)
        try:
            packed = np.array(values, np.int64)
        except OverflowError:
            return list(values)
        if 0 <= packed.min() <= packed.max() < 256:
            packed = packed.astype(np.uint8)
        return {"numbers": self.array(packed)}

    def _of_one_class(self, values: list[Any]) -> Any:
        cls = type(values[0])
        kind = kinds.of_class(cls).kind
        if cls in (str, pathlib.PosixPath):
            return {"texts": [self._marked(list(map(str, values))), cls is not str]}
        if cls is float and len(values) >= _PACKED_ITEMS:
            return {"numbers": self.array(np.array(values, np.float64))}
        if cls in kinds.PLAIN:
            return self._integers(values) if cls is int else list(values)
        if issubclass(cls, (np.number, np.bool_)) and not issubclass(cls, np.timedelta64):
            return {"scalars": self.array(np.array(values, cls))}
        if kind is Kind.ATOM:
            return {"trees": [self._state.encode(atom, f"{self._name}/{self._label}") for atom in values]}
        if kind is Kind.TUPLE:
            return self._grouped(values, map(kinds.of_class(cls).container.__len__, values), self._tuples)
        return {"objects": self._integers(self._number(values))}

    def _has_marked(self, texts: Iterable[str]) -> bool:
        joined = "\n".join(texts)
        self.sizes[self._label] += 0 if self._whole else len(joined)
        return any(text in joined for text in self.markers)

    def _marked(self, texts: list[str]) -> list[str]:
        """Return the texts with a marker in place of each text that must not be stored."""
        if self._has_marked(texts):
            for hidden, marker in self.markers.items():
                texts = [text.replace(hidden, marker) for text in texts]
        return texts

    def _tuples(self, values: list[Any]) -> Any:
        """Write tuples or frozen sets of one class and length. Short ones are stored field by field."""
        cls = type(values[0])
        rows = values if issubclass(cls, tuple) else [contents.items(members) for members in values]
        width = len(rows[0])
        name = None if cls is tuple else self._column([cls])
        if width > _MOST_FIELDS:
            return {"long tuples": [name, width, self._column(list(itertools.chain.from_iterable(rows)))]}
        fields = [list(map(operator.itemgetter(field), rows)) for field in range(width)]
        return {"tuples": [name, len(values), [self._column(field) for field in fields]]}

    # Blocks

    def _number(self, values: list[Any]) -> list[int]:
        """Return the numbers of some objects of one class, and add blocks for those that have none yet."""
        ids = list(map(id, values))
        new = dict(zip(ids, values, strict=True))
        for key in new.keys() & self._numbers.keys():
            del new[key]
        self._alive.append(values)
        existing = {id(node.get()): node.path for node in self._known.graph.among(new)}
        special = (existing.keys() - self._known.replaced) | (new.keys() & self._known.places.keys())
        in_order = [key for key in new if key in special] if special else []  # As a rule there are none.
        for key in in_order:
            value = new.pop(key)
            if key in existing:
                self._add_existing(value, existing[key])
            elif key in self._known.by_place:
                self._add([value], {"place": self._known.places[key][1]})
            else:
                self._add_new([value], {"place": self._known.places[key][1]})
        if new:
            self._add_new(list(new.values()), {})
        return list(map(self._numbers.__getitem__, ids))

    def _add(self, values: list[Any], block: dict[str, Any]) -> None:
        self._numbers.update(zip(map(id, values), itertools.count(len(self._numbers))))
        self.blocks.append(block)

    def _add_existing(self, value: Any, path: list[str]) -> None:
        """Add an object that the script had at the loop's entry. As a rule its path or name is enough."""
        kind = kinds.of(value).kind
        shared = isinstance(value, (torch.nn.Module, torch.optim.Optimizer)) or id(value) in self._known.owned
        if not self._whole or shared or kind not in (Kind.OBJECT, Kind.ARRAY) or kinds.is_composite(value):
            name = recipes.name_of(value) if kind is Kind.NAMESPACE else None
            self._add([value], {"name": name} if name else {"path": path})
            return
        self.stored_whole.add(id(value))
        if kind is Kind.ARRAY:
            self._add_array(value, {"path": path})
        else:
            self._add_objects([value], {"path": path})

    def _add_new(self, values: list[Any], place: dict[str, Any]) -> None:
        """Add objects of one class that the loop has made."""
        kind = kinds.of(values[0]).kind
        if kind is Kind.OBJECT and self._can_name(type(values[0])):
            self._add_objects(values, place)
            return
        if kind is Kind.ARRAY and len(values) >= _PACKED_ITEMS:
            values = self._add_stacked(values)
        for value in values:
            if id(value) in self._numbers:  # The recipe of an earlier one has it as a part.
                continue
            name = recipes.name_of(value) if kind in (Kind.NAMESPACE, Kind.LINK, Kind.NATIVE) else None
            if kind is Kind.ARRAY and kinds.is_composite(value):
                self._add_recipe(value, place)
            elif kind is Kind.ARRAY:
                self._add_array(value, place)
            elif name:
                self._add([value], {"name": name})
            elif _has_recipe(value, has_place=bool(place)):
                self._add_recipe(value, place)
            else:
                self._add_lost(value, place)

    def _can_name(self, cls: type) -> bool:
        """Return whether a restore can find this class again."""
        return bool(self._known.graph.node_of(cls) or recipes.name_of(cls) or recipes.is_parametrized(cls))

    def _add_lost(self, value: Any, place: dict[str, Any]) -> None:
        """Add an object that cannot be stored. One with a place is missed only if the epoch's start makes no other."""
        why = unseen.why(value, is_lost=True) if "place" in place else None
        self._add([value], {**place, "needed": why} if why else dict(place))
        self.lost.append((self._label, value, "place" in place))

    def _add_objects(self, values: list[Any], where: dict[str, Any]) -> None:
        """Add a block for objects of one class. Their contents follow later, as they may lead back to them."""
        cls = type(values[0])
        self._spend(sum(map(contents.length, values)) if self._copies else 0)
        is_sequence = kinds.of_class(cls).container in (list, set, collections.deque)
        block = {**where, "count": len(values), "is_sequence": is_sequence}
        self._add(values, block)
        block["class"] = self._column([cls])
        if issubclass(cls, (collections.deque, collections.defaultdict)):
            name = "maxlen" if issubclass(cls, collections.deque) else "default_factory"
            block["options"] = self._column([getattr(container, name) for container in values])
        self._todo.append((block, values))

    def _add_contents(self, block: dict[str, Any], values: list[Any]) -> None:
        known = kinds.of(values[0])
        if known.has_dict or known.slots or type(values[0]) is types.CellType:
            runs = [list(itertools.chain.from_iterable(_attributes(value).items())) for value in values]
            block["attributes"] = self._runs(runs, are_named=True)
        if known.container is set:
            self._new_sets += values
        if known.container:
            runs = [contents.items(container) for container in values]
            block["items"] = self._runs(runs, are_named=known.container in kinds.DICTS)

    def _runs(self, runs: list[list[Any]], *, are_named: bool) -> list[Any]:
        """Write several lists as their lengths and one column. `are_named`: they have names and values in turn."""
        flat = runs[0] if len(runs) == 1 else list(itertools.chain.from_iterable(runs))
        if are_named:
            flat = redaction.without_secrets(flat, self.markers)
        return [self._integers(list(map(len, runs))), self._column(flat)]

    def _add_recipe(self, value: Any, place: dict[str, Any]) -> None:
        try:
            recipe = recipes.of(value)
        except recipes.Unstorable:
            self._add_lost(value, place)
            return
        block = {**place, "module": type(value).__module__}
        self._add([value], block)
        block["recipe"] = self._column([*recipe[:3], tuple(recipe[3]), tuple(recipe[4])])

    def _add_array(self, value: Any, where: dict[str, Any]) -> None:
        """Add an array, as a view if its memory is that of one that a restore will have."""
        view = None if "path" in where else self._views.of(value)
        if view and (id(view[0]) in self._numbers or self._known.graph.node_of(view[0])):
            block = {"view": view[1]}
            self._add([value], block)
            block["of"] = self._column([view[0]])
            return
        try:
            block = {**where, "array": self.array(value)}
        except InputError:
            if isinstance(value, np.ndarray):
                self._add_recipe(value, where)
            else:
                self._add_lost(value, where)
            return
        self._add([value], block)
        self._views.add(value)
        if isinstance(value, torch.Tensor) and _has_attributes(value):
            self._todo.append((block, [value]))

    def _add_stacked(self, values: list[Any]) -> list[Any]:
        """Stack the small arrays that have one form, and return the others."""
        forms: dict[Any, list[Any]] = collections.defaultdict(list)
        for value, form in zip(values, self._views.forms(values), strict=True):
            forms[form].append(value)
        others = forms.pop(None, [])
        for group in forms.values():
            first = group[0]
            if len(group) < _PACKED_ITEMS or first.nbytes > _SMALL_BYTES:
                others += group
                continue
            self._spend(len(group) * first.nbytes // 64)
            stacked = np.array(group) if isinstance(first, np.ndarray) else torch.stack(group)
            self._add(group, {"count": len(group), "stacked": self.array(stacked)})
        return others


def _has_recipe(value: Any, *, has_place: bool) -> bool:
    if kinds.of(value).kind in (Kind.LINK, Kind.NATIVE):
        return not kinds.is_file(type(value))
    if recipes.is_parametrized(value) or kinds.is_finished_generator(value):
        return True
    return recipes.can_remake(type(value)) and not has_place


def _has_steady_order(members: set[Any]) -> bool:
    """Return whether a set's order can be restored. Members that are hashed by address differ in each process."""
    classes: set[Any] = set(map(type, members))
    return bool(members) and all(cls.__hash__ is not object.__hash__ for cls in classes)


def _has_attributes(tensor: torch.Tensor) -> bool:
    return bool(vars(tensor)) or (
        tensor.is_leaf and (tensor.grad is not None or bool(tensor._backward_hooks))
    )


def _attributes(value: Any) -> dict[str, Any]:
    """Return what it takes to make the object anew, which is more than the walk looks at."""
    attributes = contents.attributes(value)
    if isinstance(value, torch.nn.Parameter):  # No other component knows of one that the loop has made.
        return {**attributes, "grad": value.grad}
    if isinstance(value, DistributedDataParallel):
        own = {name: part for name, part in attributes.items() if name not in ddp.OVERRIDDEN}
        return {**own, DDP_OPTIONS: ddp.options_of(value)}
    if isinstance(value, torch.nn.Module):
        skipped = kinds.of(value).hidden
        return attributes | {name: part for name, part in vars(value).items() if name in skipped}
    return attributes
