"""Rehearse a restore on copies, to show in a run's first minute whether one could work."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable
from typing import Any

from resumer.checkpoint.format import sharded
from resumer.checkpoint.format.columns import OBJECTS
from resumer.checkpoint.format.trees import Decoder, State
from resumer.snapshot.baseline import name_of_slot
from resumer.snapshot.reader import TableReader
from resumer.training.state import randomness
from resumer.training.state.changes import Changes


class _HasFinalizer(BaseException):
    """Ends a rehearsal: a copy would run `__del__`, which may close or remove what the original still needs."""


class _CopyingReader(TableReader):
    """Makes a new object wherever a restore would fill an existing one."""

    def make(self, block: dict[str, Any]) -> list[Any]:
        if "class" in block and hasattr(self.column(block["class"])[0], "__del__"):
            raise _HasFinalizer
        if "class" in block or "array" in block:
            block = {key: part for key, part in block.items() if key not in ("path", "place")}
        return super().make(block)

    def set_attributes(self, owner: Any, attributes: dict[str, Any], block: dict[str, Any]) -> None:
        known = dict(self.problems)
        super().set_attributes(owner, attributes, block)
        if "path" in block or "place" in block:  # The object that a restore finds has the missing parts.
            self.problems = known


def rehearse_restore(state: State, changes: Changes) -> dict[str, str]:
    """Build a capture's objects anew, and return the reason for each that could not be built, by its name.

    It writes nothing into the script's own objects, so it runs no `load_state_dict`.
    """
    trees = json.loads(json.dumps(state.trees))
    by_layout = {sharded.layout(dtensor): dtensor for dtensor in state.distributed.values()}

    def make_dtensor(_: str, description: dict[str, Any], shard: Callable[[], Any]) -> Any:
        template = by_layout.get(description["layout"])
        return None if template is None else sharded.like(template, shard(), description)

    decoder = Decoder(state.tensors, make_dtensor)
    reader = _CopyingReader(
        trees[OBJECTS], lambda tree: decoder(tree, OBJECTS), changes.baseline.graph, changes.placed(), {}
    )
    decoder.objects = reader.values
    wanted = [(name, trees[name]) for name in changes.named()]
    for entry in trees[OBJECTS]["entries"]:
        if "blocks" in entry:
            wanted.append((name_of_slot(entry["path"], entry["slot"]), {"object": entry["values"]}))
    with randomness.preserved(changes.tracked.process_generators), contextlib.suppress(_HasFinalizer):
        for name, tree in wanted:
            reader.label = name
            try:
                decoder(tree, name)
            except Exception as error:  # It may be a library's own code.
                reader.problems.setdefault(name, str(error).rstrip("."))
    return reader.problems
