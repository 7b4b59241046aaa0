"""Give the tracked objects the state that a checkpoint has under their names, once for each waypoint and once more."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping
from typing import Any

import torch

from resumer.checkpoint.format import tensors
from resumer.checkpoint.format.columns import OBJECTS
from resumer.checkpoint.format.trees import State
from resumer.errors import Refused
from resumer.snapshot.graph import Node
from resumer.training.base import replicas
from resumer.training.base.component import SavedState
from resumer.training.records.reporter import Reporter
from resumer.training.state import adapters, variables
from resumer.training.state.changes import Changes
from resumer.training.state.waypoints import Moment

Tensors = Mapping[str, torch.Tensor]


class NamedRestore(abc.ABC):
    """Restores the objects of one checkpoint on one rank. Make it once the loop has been entered.

    It has what all formats share: it reads the named objects once, and later only those that have changed again.
    """

    def __init__(self, saved: SavedState, changes: Changes, reporter: Reporter) -> None:
        """Refuse a resize or an import that a tracked object cannot take."""
        self._saved = saved
        self._loader = saved.loader
        self._trees = saved.loader.index.trees
        self._at_end = saved.at_end
        self._changes = changes
        self._tracked = changes.tracked
        self._reporter = reporter
        self._alive = [node.get() for node in changes.baseline.graph.nodes]
        """Keeps the objects alive, since restoring one may drop an object that another refers to."""
        self._named_digests: dict[str, int] | None = None
        """The named objects' digests as the last `apply` left them."""
        self._incomplete: set[str] = set()
        """The names that the next `apply` has to restore again, changed or not."""
        self.overwritten: list[tuple[Node, str]] = []
        """The slots that the last `apply` has set from the table of objects."""
        for part in self._tracked.parts():
            if part.is_split_by_rank and self._loader.resized:
                raise Refused(
                    f"{part.name} is split by rank, and cannot be resized. Go back to the old world size."
                )
            if part.is_flat and saved.is_import:
                raise Refused(
                    f"{part.name} is kept in flat buffers, which an import cannot fill. Pass --fresh, and load the "
                    "weights in the script, ahead of sharding them."
                )

    @abc.abstractmethod
    def apply(self, moment: Moment | None) -> tuple[State, replicas.Fingerprints | None]:
        """Set the objects to their state at a waypoint's moment, or with None at the save. Collective.

        Named tensors and large objects exist only as they were at the save. Returns the live state of the named
        objects, and its fingerprints if they are known.
        """

    @abc.abstractmethod
    def _set(self, adapter: adapters.Adapter, value: Any) -> None:
        """Give one named object its saved value."""

    def _restore_named(
        self, loaded: Tensors, objects: Callable[[Any], list[Any]], *, last: bool
    ) -> tuple[State, replicas.Fingerprints | None]:
        """Restore the named objects: all of them the first time, and then those that any rank has changed since.

        `loaded` has the tensors that are read already, and `objects` builds what refers to the main table.
        """
        group = self._loader.group
        named = self._changes.named()
        live = self._tracked.capture(named.values())
        fingerprints = None
        names = set(named)
        if self._named_digests is not None:
            fingerprints = tensors.fingerprint_all(live.tensors)
            now = replicas.digests(live, fingerprints)
            keys = {key for key, _ in now.items() ^ self._named_digests.items()} | self._incomplete
            changed = {key.removeprefix("tree ").partition("/")[0] for key in keys}
            names = set().union(*group.gather_any(changed or None))
        if group.maximum([bool(names)])[0]:
            values = group.together(lambda: self._read_named(names & named.keys(), live, loaded, objects))
            group.together(lambda: self._set_named(values, named))
            live = self._tracked.capture(named.values())
            fingerprints = None if last else self._loader.fingerprints(live)
        self._named_digests = None if last else replicas.digests(live, fingerprints or {})
        return live, fingerprints

    def _read_named(
        self, names: set[str], live: State, loaded: Tensors, objects: Callable[[Any], list[Any]]
    ) -> dict[str, Any]:
        """Read and decode the saved values of these named objects.

        One object may refer to another's tensors. After the first time, the live ones of the others serve.
        """
        if self._named_digests is None:
            wanted = self._loader.names(lambda name: not name.startswith("."))
            of_others = {}
        else:
            wanted = self._loader.names(names.__contains__)
            of_others = live.tensors
        usable = {
            name: tensor
            for name, tensor in loaded.items()
            if name not in live.writable or live.tensors[name].data_ptr() == tensor.data_ptr()
        }
        read = self._loader.read(wanted - usable.keys(), live)
        decode = self._loader.decoder(of_others | usable | read, live)
        decode.objects = objects
        return {name: decode(tree, name) for name, tree in self._trees.items() if name in names}

    def _set_named(self, values: Mapping[str, Any], named: Mapping[str, adapters.Adapter]) -> None:
        """Hand each value to its object: models and optimizers first, and otherwise by name."""
        first = (adapters.Model, adapters.Optimizer)
        self._incomplete = set()
        for name in sorted(values, key=lambda name: (not isinstance(named[name], first), name)):
            self._set(named[name], values[name])

    def require_same_names(self) -> None:
        """Refuse a checkpoint that holds other names than the script tracks, unless that is allowed.

        A name that resumer gave may be new: the checkpoint has that object in its table, or not at all.
        """
        saved = self._saved
        then = {name for name in saved.loader.index.trees if not name.startswith(".")}
        now = set(self._changes.named())
        optional = {variables.VARIABLES} if saved.has(OBJECTS) else set()
        unused = then - now - optional
        fresh = now - then - self._tracked.automatic.keys() - {variables.VARIABLES}
        if not unused and not fresh and (then or not saved.is_import):
            return
        # An import brings what it can, but one that matches nothing would be a silent start from zero.
        has_model = then & self._tracked.targets(adapters.Model).keys()
        if "tracked" not in saved.allow_changes and not (saved.is_import and has_model):
            raise Refused(
                f"the checkpoint holds {', '.join(sorted(then))}, but the script tracks "
                f"{', '.join(sorted(now)) or 'nothing'}.\n"
                "Give the same names with run.track, accept it with `allow_changes: [tracked]`, or pass --fresh."
            )
        lacking = ", ".join(sorted(now - then)) or "nothing"
        left = ", ".join(sorted(unused)) or "nothing"
        self._reporter.warn(f"tracked, but not in the checkpoint: {lacking}. In it, but not tracked: {left}.")
