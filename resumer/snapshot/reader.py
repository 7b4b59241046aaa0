"""Build the objects of a table in the training process. Those that exist already are filled in place."""

from __future__ import annotations

import collections
import functools
import itertools
import pathlib
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from resumer.checkpoint.format import sharded
from resumer.checkpoint.format.columns import Table
from resumer.cpython import sets
from resumer.patches import ddp
from resumer.snapshot import contents, digests, kinds, recipes, shared_memory
from resumer.snapshot.graph import BULK_ITEMS, ObjectGraph, name_of, steps_to_items
from resumer.snapshot.writer import DDP_OPTIONS

NOT_STORED: Any = object()
"""Stands for an object that was not stored, or cannot be built. Whatever is in its place stays."""

_STATE_DICT_CONTAINERS = (dict, collections.OrderedDict, list, tuple)


class TableReader(Table):
    """Builds the objects of one table that `TableWriter` wrote."""

    def __init__(
        self,
        tree: Any,
        decode: Callable[[Any], Any],
        graph: ObjectGraph,
        places: Mapping[tuple[str, ...], Any],
        markers: Mapping[str, str],
    ) -> None:
        """Read `tree`. `places` has the objects that the start of the epoch has made again, by their paths."""
        super().__init__(tree, decode)
        self._graph = graph
        self._places = places
        self._markers = markers
        self.label = "an object"
        """The name of what is being read."""
        self.has_gaps = False
        """True once any value was NOT_STORED."""
        self.problems: dict[str, str] = {}
        """Why each object could not be restored, by its name."""
        self._sets = tree.get("sets", [])
        self._new_wrappers: list[tuple[Any, dict[str, Any]]] = []
        self._gaps: dict[int, list[Callable[[Any], None]]] = collections.defaultdict(list)
        """By the id of an object that was to hold a NOT_STORED: functions that fill it again from another."""

    def finish(self) -> None:
        """Do what has to wait until all else is restored. Collective if the loop has made a DDP wrapper."""
        for members, layout in self.values(self._sets):
            if isinstance(members, set):
                sets.arrange(members, layout)
        for wrapper, options in self._new_wrappers:
            ddp.complete(wrapper, options)

    def make(self, block: dict[str, Any]) -> list[Any]:
        """Return the objects of a block. Those that cannot be built are NOT_STORED, and noted in `problems`."""
        try:
            objects = self._make(block)
        except recipes.Unstorable as problem:
            self.problems.setdefault(name_of(block["path"]) if "path" in block else self.label, str(problem))
            objects = [NOT_STORED] * int(block.get("count", 1))
        self.has_gaps |= objects[0] is NOT_STORED
        return objects

    def _make(self, block: dict[str, Any]) -> list[Any]:
        live = self._places.get(tuple(block.get("place", ())), NOT_STORED)
        node = self._graph.find(block["path"]) if "path" in block else None
        if node and node.get() is not None:
            live = node.get()
        if "name" in block:
            return [recipes.by_name(*block["name"])]
        if "class" in block:
            return self._empty(block, live)
        if "view" in block:
            (base,) = self.column(block["of"])
            return [base if base is NOT_STORED else shared_memory.view(base, *block["view"])]
        if "recipe" in block:
            return [self._from_recipe(block, live)]
        if "array" in block and live is not NOT_STORED:
            saved = self.decode(block["array"])
            if "place" in block and _form(live) != _form(saved):
                return [saved]
            put_elements(live, saved)
        elif "array" in block or "stacked" in block:
            return super().make(block)
        elif "path" in block and live is NOT_STORED:
            raise recipes.Unstorable("the script no longer has it")
        elif "needed" in block and live is NOT_STORED:
            raise recipes.Unstorable(f"it holds {block['needed'].rstrip('.')}")
        return [live]

    def _empty(self, block: dict[str, Any], live: Any) -> list[Any]:
        """Return the objects that a block's contents will go into: the live one if it fits, else empty ones."""
        (cls,) = self.column(block["class"])
        if type(live) is cls:
            return [live]
        if cls is NOT_STORED or kinds.of_class(cls).kind is not kinds.Kind.OBJECT:
            raise recipes.Unstorable("the script no longer has its class")
        base = next(
            base for base in cls.__mro__ if type(vars(base).get("__new__")) is types.BuiltinFunctionType
        )
        objects = [base.__new__(cls) for _ in range(block["count"])]
        if issubclass(cls, torch.optim.Optimizer):  # Only its constructor has its class call the hooks.
            objects[0]._patch_step_function()
        for container, option in zip(objects, self.column(block.get("options", [])), strict=False):
            if isinstance(container, collections.deque):
                collections.deque.__init__(container, (), option)
            elif option is not NOT_STORED:
                container.default_factory = option
        return objects

    def _from_recipe(self, block: dict[str, Any], live: Any) -> Any:
        recipe = self.column(block["recipe"])
        # The linking recipes only refer to their parts, which may refer to them in turn.
        if recipe[0] not in recipes.LINKING:
            self.fill_all()
        if _any_not_stored(recipe):
            return live
        try:
            return recipes.build(block["module"], *recipe)
        except Exception as error:  # It is a library's own code.
            raise recipes.Unstorable(f"building it failed with {error!r}") from None

    def texts(self, texts: list[str], are_paths: bool) -> list[Any]:
        joined = "".join(texts)
        for text, marker in self._markers.items():
            if marker in joined:
                texts = [stored.replace(marker, text) for stored in texts]
        return list(map(pathlib.Path, texts) if are_paths else texts)

    def tuples(self, cls: Any, rows: Any) -> list[Any]:
        (cls,) = self.column(cls) if cls else [tuple]
        if cls in (tuple, NOT_STORED):
            return list(rows)
        if hasattr(cls, "n_fields"):  # as the result of torch.max
            return list(map(cls, rows))
        return list(map(functools.partial(kinds.of_class(cls).container.__new__, cls), rows))

    def set_attributes(self, owner: Any, saved: dict[str, Any], block: dict[str, Any]) -> None:
        """Give an object its saved attributes. It keeps its own where one could not be stored."""
        if owner is NOT_STORED:
            return
        options = saved.pop(DDP_OPTIONS, None)
        if options is not None and not hasattr(owner, "reducer"):
            self._new_wrappers.append((owner, options))
        for name in kinds.of(owner).hidden & saved.keys():
            if name in vars(owner):  # This attempt has made the object, and so has its own.
                del saved[name]
        merged = saved
        if _any_not_stored(saved.values()):
            live = contents.attributes(owner)
            lost = [name for name, value in saved.items() if _any_not_stored([value]) and name not in live]
            if lost:
                self.problems.setdefault(
                    self.label, f"its {lost[0]} could not be stored. Make that before the loop"
                )
            self._gaps[id(owner)].append(lambda old: contents.fill(owner, _merge_attributes(saved, old)))
            merged = _merge_attributes(saved, owner)
        if "array" in block and not owner.is_leaf:
            merged.pop("requires_grad", None)
        contents.fill(owner, merged)

    def set_items(self, owner: Any, items: list[Any]) -> None:
        """Give a container its saved items. It keeps its own where one could not be stored."""
        if owner is NOT_STORED:
            return
        merged = merge_items(items, owner) if self.has_gaps else items
        if merged is not items:
            self._gaps[id(owner)].append(lambda old: contents.set_items(owner, merge_items(items, old)))
        contents.set_items(owner, merged)

    def parts_to_keep(self, owner: Any) -> dict[str, Any]:
        """Return what `fill_gaps` needs to know of an object. Call it before the object is changed."""
        return parts_of(owner) if self._gaps else {}

    def fill_gaps(self, owner: Any, before: dict[str, Any]) -> None:
        """Replace each NOT_STORED in a new part of `owner`, at any depth, by what the old part has in that place."""
        todo = [(owner, before)]
        seen = {}
        while todo and self._gaps:
            owner, before = todo.pop()
            for step, new in parts_of(owner).items():
                old = before.get(step, new)
                if new is not old and type(new) is type(old) and id(new) not in seen:
                    seen[id(new)] = new
                    for fill in self._gaps.pop(id(new), ()):
                        fill(old)
                    todo.append((new, parts_of(old)))


def _form(array: Any) -> tuple[Any, ...]:
    return type(array), *(getattr(array, name, None) for name in ("shape", "dtype", "requires_grad"))


def parts_of(value: Any) -> dict[str, Any]:
    """Return an object's attributes and items, by their names and steps."""
    items = contents.items(value) if contents.length(value) <= BULK_ITEMS else []
    return contents.attributes(value) | dict(zip(steps_to_items(value, items), items, strict=True))


def merge(saved: Any, live: Any) -> Any:
    """Return the saved value, using the live object wherever a part could not be stored.

    It looks only into tuples, which cannot be filled in place and so are made again.
    """
    if not _any_not_stored([saved]):
        return saved
    if saved is not NOT_STORED and isinstance(live, tuple) and len(live) == len(saved):
        return tuple.__new__(type(saved), map(merge, saved, live))
    return live


def _merge_attributes(saved: dict[str, Any], owner: Any) -> dict[str, Any]:
    """Merge saved attributes with those of `owner`. One that neither has becomes None."""
    live = contents.attributes(owner)
    return {name: merge(value, live.get(name)) for name, value in saved.items()}


def merge_items(saved: list[Any], owner: Any) -> list[Any]:
    """Merge saved items with those of the container `owner`. One that neither has is left out."""
    if not _any_not_stored(saved):
        return saved
    live = contents.items(owner)
    if not isinstance(owner, dict):
        items = map(merge, saved, itertools.chain(live, itertools.repeat(NOT_STORED)))
        return [item for item in items if item is not NOT_STORED]
    live_by_key = dict(zip(live[::2], live[1::2], strict=True))
    pairs = []
    for key, value in zip(saved[::2], saved[1::2], strict=True):
        merged = merge(value, live_by_key.get(key, NOT_STORED))
        if key is not NOT_STORED and merged is not NOT_STORED:
            pairs += [key, merged]
    return pairs


def merge_state_dict(saved: Any, live: Any) -> Any:
    """Merge two state dicts at any depth, and change neither. An entry that neither has is left out."""
    if type(saved) not in _STATE_DICT_CONTAINERS:
        return merge(saved, live)
    live_parts = _by_key(live) if type(live) is type(saved) else {}
    merged = {
        key: merge_state_dict(part, live_parts.get(key, NOT_STORED)) for key, part in _by_key(saved).items()
    }
    has_gaps = _any_not_stored(merged.values())
    if not has_gaps and all(part is saved[key] for key, part in merged.items()):
        return saved
    if has_gaps and live is NOT_STORED:
        return NOT_STORED
    kept = {key: part for key, part in merged.items() if part is not NOT_STORED}
    return type(saved)(kept if isinstance(saved, dict) else kept.values())


def _by_key(container: Any) -> dict[Any, Any]:
    return container if isinstance(container, dict) else dict(enumerate(container))


def holds_not_stored(state: Any) -> bool:
    """Return whether any part of a state dict could not be stored."""
    if type(state) not in _STATE_DICT_CONTAINERS:
        return _any_not_stored([state])
    return any(map(holds_not_stored, state.values() if isinstance(state, dict) else state))


def _any_not_stored(values: Iterable[Any]) -> bool:
    """Return whether NOT_STORED is among the values or in their tuples. Other containers may have cycles."""
    return any(
        value is NOT_STORED or (isinstance(value, tuple) and _any_not_stored(value)) for value in values
    )


def refill(old: Any, new: Any) -> Any:
    """Copy the content of `new` into `old` and return `old`. If `old` cannot take it, return `new`."""
    if old is new or type(old) is not type(new):
        return new
    if isinstance(old, (torch.Tensor, np.ndarray)) and _form(old) == _form(new) and digests.size_of(old):
        put_elements(old, new)
    elif type(old) in kinds.CONTAINERS:
        before = contents.items(old)
        after = contents.items(new)
        contents.set_items(old, list(map(refill, before, after)) if len(before) == len(after) else after)
    else:
        return new
    return old


def put_elements(live: Any, saved: Any) -> None:
    """Copy saved elements into a live array, unless they were read straight into it.

    A NumPy array may be given as its bytes.
    """
    if isinstance(live, np.ndarray):
        if not np.may_share_memory(live, saved) and live.flags.writeable:
            if saved.nbytes != live.nbytes:
                raise recipes.Unstorable("it has another size now")
            np.asarray(live)[...] = digests.raw(saved).view(live.dtype).reshape(live.shape)
        return
    if live.shape != saved.shape:
        raise recipes.Unstorable("it has another shape now")
    if sharded.is_dtensor(live):
        live = sharded.local(live)
        saved = sharded.local(saved)
    with torch.no_grad():
        if live.is_sparse:  # A copy gives it new indices and values, which a detached one would not pass on.
            live.copy_(saved)
        elif live.layout != torch.strided or live.data_ptr() != saved.data_ptr():
            live.detach().copy_(saved)
