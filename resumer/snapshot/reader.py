"""Build the objects of a table in the training process. Those that exist already are filled in place."""

from __future__ import annotations

import collections
import functools
import pathlib
import types
from collections.abc import Callable, Mapping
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
"""In place of an object that was not stored, or cannot be built. Whatever is in its place stays."""


class TableReader(Table):
    def __init__(
        self,
        tree: Any,
        decode: Callable[[Any], Any],
        index: ObjectGraph,
        places: Mapping[tuple[str, ...], Any],
        markers: Mapping[str, str],
    ) -> None:
        """`places` has the objects that the start of the epoch has made again, by their paths."""
        super().__init__(tree, decode)
        self._index = index
        self._places = places
        self._markers = markers
        self.label = "an object"
        """The name of what is being read."""
        self.has_gaps = False
        """Whether any value so far was NOT_STORED."""
        self.problems: dict[str, str] = {}
        """By the name of each object that could not be restored: why."""
        self._sets = tree.get("sets", [])
        self._new_wrappers: list[tuple[Any, dict[str, Any]]] = []
        self._gaps: dict[int, list[Callable[[Any], None]]] = collections.defaultdict(list)
        """By the id of an object that was to hold a NOT_STORED: what fills it again, with the parts of another."""

    def finish(self) -> None:
        """Do what has to wait until all else is restored. Collective if the loop has made a DDP wrapper."""
        for members, layout in self.values(self._sets):
            if isinstance(members, set):
                sets.arrange(members, layout)
        for wrapper, options in self._new_wrappers:
            ddp.complete(wrapper, options)

    def make(self, block: dict[str, Any]) -> list[Any]:
        try:
            made = self._make(block)
        except recipes.Unstorable as problem:
            self.problems.setdefault(name_of(block["path"]) if "path" in block else self.label, str(problem))
            made = [NOT_STORED] * int(block.get("count", 1))
        self.has_gaps |= made[0] is NOT_STORED
        return made

    def _make(self, block: dict[str, Any]) -> list[Any]:
        live = self._places.get(tuple(block.get("place", ())), NOT_STORED)
        if "path" in block and (node := self._index.find(block["path"])) and node.get() is not None:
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
        (cls,) = self.column(block["class"])
        if type(live) is cls:
            return [live]
        if cls is NOT_STORED or kinds.of_class(cls).kind is not kinds.Kind.OBJECT:
            raise recipes.Unstorable("the script no longer has its class")
        base = next(
            each for each in cls.__mro__ if type(vars(each).get("__new__")) is types.BuiltinFunctionType
        )
        made = [base.__new__(cls) for _ in range(block["count"])]
        for each, option in zip(made, self.column(block.get("options", [])), strict=False):
            if isinstance(each, collections.deque):
                collections.deque.__init__(each, (), option)
            elif option is not NOT_STORED:
                each.default_factory = option
        return made

    def _from_recipe(self, block: dict[str, Any], live: Any) -> Any:
        recipe = self.column(block["recipe"])
        if (
            recipe[0] not in recipes.LINKING
        ):  # Those only refer to their parts, which may refer to them in turn.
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
                texts = [each.replace(marker, text) for each in texts]
        return list(map(pathlib.Path, texts) if are_paths else texts)

    def tuples(self, cls: Any, rows: Any) -> list[Any]:
        (cls,) = self.column(cls) if cls else [tuple]
        if cls in (tuple, NOT_STORED):
            return list(rows)
        if hasattr(cls, "n_fields"):  # as the result of torch.max
            return list(map(cls, rows))
        return list(map(functools.partial(kinds.of_class(cls).container.__new__, cls), rows))

    def set_attributes(self, owner: Any, found: dict[str, Any], block: dict[str, Any]) -> None:
        if owner is NOT_STORED:
            return
        options = found.pop(DDP_OPTIONS, None)
        if options is not None and not hasattr(owner, "reducer"):
            self._new_wrappers.append((owner, options))
        for name in kinds.of(owner).hidden & found.keys():
            if name in vars(owner):  # This attempt has made the object, and so has its own.
                del found[name]
        if _any_not_stored(found.values()):
            live = contents.attributes(owner)
            if lost := [name for name, each in found.items() if _any_not_stored([each]) and name not in live]:
                self.problems.setdefault(
                    self.label, f"its {lost[0]} could not be stored. Make that before the loop"
                )
            saved = found
            self._gaps[id(owner)].append(lambda old: contents.fill(owner, _with_live_attributes(old, saved)))
            found = _with_live_attributes(owner, found)
        if "array" in block and not owner.is_leaf:
            found.pop("requires_grad", None)
        contents.fill(owner, found)

    def set_items(self, owner: Any, items: list[Any]) -> None:
        if owner is NOT_STORED:
            return
        merged = self.with_live_items(owner, items)
        if merged is not items:
            self._gaps[id(owner)].append(lambda old: contents.set_items(owner, _with_live_items(old, items)))
        contents.set_items(owner, merged)

    def parts_to_keep(self, owner: Any) -> dict[str, Any]:
        """For `fill_gaps`, ahead of a change to `owner`."""
        return _parts(owner) if self._gaps else {}

    def fill_gaps(self, owner: Any, before: dict[str, Any]) -> None:
        """For each NOT_STORED in a new part of `owner`, at any depth, take what the old part has in that place."""
        todo = [(owner, before)]
        seen = {}
        while todo and self._gaps:
            owner, before = todo.pop()
            for step, new in _parts(owner).items():
                old = before.get(step, new)
                if new is not old and type(new) is type(old) and id(new) not in seen:
                    seen[id(new)] = new
                    for fill in self._gaps.pop(id(new), ()):
                        fill(old)
                    todo.append((new, _parts(old)))

    def with_live_items(self, owner: Any, items: list[Any]) -> list[Any]:
        return _with_live_items(owner, items) if self.has_gaps else items


def _form(array: Any) -> tuple[Any, ...]:
    return type(array), *(getattr(array, name, None) for name in ("shape", "dtype", "requires_grad"))


def _parts(value: Any) -> dict[str, Any]:
    items = contents.items(value) if contents.length(value) <= BULK_ITEMS else []
    return contents.attributes(value) | dict(zip(steps_to_items(value, items), items, strict=True))


def or_live(saved: Any, live: Any) -> Any:
    """`live` for a NOT_STORED. A tuple cannot be filled in place, so one that holds a NOT_STORED is made again."""
    if not _any_not_stored([saved]):
        return saved
    if saved is not NOT_STORED and isinstance(live, tuple) and len(live) == len(saved):
        return tuple.__new__(type(saved), map(or_live, saved, live))
    return live


def with_live(saved: Any, live: Any) -> Any:
    """Return the saved state dict, with the live one's value wherever a part could not be stored."""
    if type(saved) not in (dict, collections.OrderedDict, list, tuple):
        return or_live(saved, live)
    is_dict = isinstance(saved, dict)
    known = dict(live if is_dict else enumerate(live)) if type(live) is type(saved) else {}
    pairs = saved.items() if is_dict else enumerate(saved)
    merged = {key: with_live(each, known.get(key, NOT_STORED)) for key, each in pairs}
    if all(
        each is saved[key] for key, each in merged.items() if each is not NOT_STORED
    ) and not _any_not_stored(merged.values()):
        return saved
    if live is NOT_STORED and _any_not_stored(merged.values()):
        return NOT_STORED
    kept = {key: each for key, each in merged.items() if each is not NOT_STORED}
    return type(saved)(kept if is_dict else kept.values())


def refill(old: Any, new: Any) -> Any:
    """`old` with the content of `new`, if it can take that. Else `new`."""
    if old is new or type(old) is not type(new):
        return new
    if isinstance(old, (torch.Tensor, np.ndarray)) and _form(old) == _form(new) and digests.size_of(old):
        put_elements(old, new)
    elif type(old) in kinds.CONTAINERS:
        before, after = contents.items(old), contents.items(new)
        contents.set_items(old, list(map(refill, before, after)) if len(before) == len(after) else after)
    else:
        return new
    return old


def holds_not_stored(state: Any) -> bool:
    if type(state) not in (dict, collections.OrderedDict, list, tuple):
        return _any_not_stored([state])
    return any(map(holds_not_stored, state.values() if isinstance(state, dict) else state))


def _any_not_stored(values: Any) -> bool:
    return any(each is NOT_STORED or (isinstance(each, tuple) and _any_not_stored(each)) for each in values)


def _with_live_attributes(owner: Any, found: dict[str, Any]) -> dict[str, Any]:
    live = contents.attributes(owner)
    return {name: or_live(each, live.get(name)) for name, each in found.items()}


def _with_live_items(owner: Any, items: list[Any]) -> list[Any]:
    """For each NOT_STORED the item that is there now. Where there is none, the entry is left out."""
    if not _any_not_stored(items):
        return items
    live = contents.items(owner)
    if not isinstance(owner, dict):
        merged = (
            or_live(each, live[index] if index < len(live) else NOT_STORED)
            for index, each in enumerate(items)
        )
        return [each for each in merged if each is not NOT_STORED]
    now = dict(zip(live[::2], live[1::2], strict=True))
    pairs = (
        (key, or_live(each, now.get(key, NOT_STORED)))
        for key, each in zip(items[::2], items[1::2], strict=True)
    )
    return [
        part for pair in pairs if pair[0] is not NOT_STORED and pair[1] is not NOT_STORED for part in pair
    ]


def put_elements(live: Any, saved: Any) -> None:
    """A restore may have read straight into the live array. A NumPy array may be given as its bytes."""
    if isinstance(live, np.ndarray):
        if not np.may_share_memory(live, saved) and live.flags.writeable:
            if saved.nbytes != live.nbytes:
                raise recipes.Unstorable("it has another size now")
            live[...] = digests.raw(saved).view(live.dtype).reshape(live.shape)
        return
    if live.shape != saved.shape:
        raise recipes.Unstorable("it has another shape now")
    if sharded.is_dtensor(live):
        live, saved = sharded.local(live), sharded.local(saved)
    if live.layout != torch.strided or live.data_ptr() != saved.data_ptr():
        with torch.no_grad():
            live.detach().copy_(saved)
