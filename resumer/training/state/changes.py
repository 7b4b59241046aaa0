"""Save all that the loop has changed, as one component of a checkpoint."""

from __future__ import annotations

import contextlib
import json
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Set
from dataclasses import replace
from types import FrameType, GeneratorType
from typing import Any

import torch

from resumer import files
from resumer.checkpoint.format import tensors
from resumer.checkpoint.format.columns import OBJECTS
from resumer.checkpoint.format.encode import State
from resumer.cpython import statements, wrapping
from resumer.patches.ddp import Wrappers
from resumer.rundir.findings import Finding, Found
from resumer.rundir.layout import RunDir
from resumer.snapshot import contents, digests, entries, kinds, output_names, outside, redaction, unseen
from resumer.snapshot.baseline import ITEMS, Baseline, name_of_slot
from resumer.snapshot.boundary import BoundaryObjects, owned_by
from resumer.snapshot.graph import Node, ObjectGraph, name_of
from resumer.snapshot.kinds import Kind
from resumer.snapshot.scopes import Scopes
from resumer.snapshot.setup import Setup
from resumer.snapshot.writer import Known, TableWriter
from resumer.training.state import generators, naming, randomness
from resumer.training.state.base import Adapter
from resumer.training.state.registry import Registry

SETUP = ".setup"
DEADLINES = ".deadlines"
GENERATORS = ".generators"
TEXTS = ".texts"
NUMBERS = ".numbers"
_WORTH_NAMING_BYTES = 50_000_000


class Changes:
    """Records one rank's objects when its loop is entered, and writes what has changed in them since.

    Use it only on the training thread.
    """

    def __init__(
        self,
        tracked: Registry,
        wrappers: Wrappers,
        run: RunDir,
        ignored: set[str],
        before_look: Callable[[], None],
        *,
        is_logical: bool,
    ) -> None:
        self.tracked = tracked
        self._wrappers = wrappers
        self._run_dir = str(run.path)
        self._run_id = run.identity().id
        self.ignored = ignored
        self.more: dict[str, object] = {}
        """Objects that count even if no variable leads to them. A framework's adapter gives them."""
        self.stages: Callable[[], Iterable[tuple[Any, bool]]] = list
        """The parts of the data pipelines in use, and for each whether it saves its own position."""
        self.keeps_numbers = False
        """If true, the set-up's plain numbers are saved, for a resume that cannot hide the script's own checkpoint."""
        self.keeps_generators = False
        """If true, the generators that wait at a `yield` are saved. See `generators.py`."""
        self.stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        """The optimizers that have stepped in this loop."""
        self.bulkiest: tuple[str, int] | None = None
        """The name and bytes of a container that has made up most of the last capture."""
        self._before_look = before_look
        """Brings up to date the objects that show their state only on demand."""
        self._generator_nodes: list[Node] = []
        self._self_saving: set[Node] = set()
        self._texts: list[list[Any]] = []
        self._numbers: list[list[Any]] = []
        self.baseline = Baseline(ObjectGraph(), lambda _: False)
        self.setup = Setup(self.baseline.index, (), {})
        self._places: dict[int, ObjectGraph] = {}
        self._named_at: dict[str, int] = {}
        """The names that were given inside the outermost loop, each with the depth of the loop that began then."""
        self._lasting_markers: dict[str, str] = {}
        self._watched = unseen.Watched(self.baseline.index)
        self._is_logical = is_logical
        self._last_stages: list[Node] = []
        """The stages of the newest pass. An iterator that they still hold after its end is no state."""
        self._scopes = Scopes()
        self._variables: naming.Variables = {}

    @property
    def markers(self) -> dict[str, str]:
        """Text that must not be stored as it is, and what stands for it."""
        return files.temporary() | self._lasting_markers

    def enter(self) -> None:
        """Name the script's models and optimizers, and take the baseline. Call it ahead of any restore."""
        tracked = self.tracked
        self.baseline = Baseline(ObjectGraph(), lambda _: False)
        self._last_stages = []
        self.stepped.clear()
        self._self_saving = set()
        self.forget_places(0)
        self._scopes.also_live = {}
        tracked.unnamed = lambda cls: {}
        with self._scopes.running(at_end=True) as running:
            self._variables = naming.name_all(tracked, {**self.more, **running}, self.ignored)
            others = {id(value) for value in self._restored_elsewhere()}
            index = ObjectGraph(lambda node: id(node.get()) in others)
            index.namespaces.update(id(scope.namespace) for scope in running.values() if scope.namespace)
            index.add({**tracked.submodules(), **running, **self.more, tracked.scope.name: tracked.scope})
            wrappers = {f".DDP wrapper {number}": ddp for number, ddp in enumerate(self._wrappers)}
            beyond = outside.roots(index) | {
                name: ddp for name, ddp in wrappers.items() if not index.node_of(ddp)
            }
            index.add(wrappers | beyond)
            if self.keeps_generators:
                _add_hidden_data(index)
        self._lasting_markers = redaction.markers(index) | {self._run_dir: "\0run.dir\0"}
        self._generator_nodes = [node for node in index.nodes if node.cls is GeneratorType]
        self._watched = unseen.Watched(index)
        self.baseline = Baseline(index, owned_by(tracked.capture(tracked.all.values())))
        tracked.unnamed = _find_unnamed(index, set(map(id, tracked.parameters().values())))
        whole = (value for value in tracked.objects.values() if not isinstance(value, torch.nn.Module))
        self.setup = Setup(
            index,
            {node for node in map(index.node_of, (*whole, *beyond.values())) if node},
            files.temporary(),
        )
        self._texts = output_names.record(index, (self._run_dir, self._run_id))
        self._numbers = self.setup.numbers(index) if self.keeps_numbers else []

    def put_numbers(self, saved: Iterable[list[Any]]) -> list[str]:
        """Give the set-up the numbers that it had in the first attempt, and return the names of those that differed."""
        differing = []
        with self.view(at_end=True) as view:
            for path, name, value in saved:
                node = view.find(path)
                if node is None or view.is_ignored(node, f".{name}"):
                    continue
                if name in node.attributes and repr(node.attributes[name]) != repr(value):
                    contents.set_attribute(node.get(), name, value)
                    differing.append(name_of([*path, f".{name}"]))
        return differing

    def put_output_names(self, saved: Iterable[list[Any]], outputs: Collection[str]) -> list[str]:
        """Give the set-up the names that the run's outputs have, and return the variables that had others."""
        with self.view(at_end=True):
            replaced = output_names.put_back(self.baseline.index, saved, outputs)
        return [name_of([*node.path, f".{name}"]) for node, name in replaced]

    def keep_live(self, frame: FrameType, names: Set[str]) -> None:
        """Save these variables of a running frame, though it will not read them again."""
        self._scopes.also_live = {frame.f_code: names}

    def of_class(self, cls: Any) -> dict[str, Any]:
        """Return the objects of this class that the script had at the loop's entry, by their names."""
        nodes = (
            node
            for node in self.baseline.index.nodes
            if issubclass(node.cls, cls) and node.kind is not Kind.NOT_SAVED
        )
        return {name_of(node.path): node.get() for node in nodes if node.get() is not None}

    def named(self) -> dict[str, Adapter]:
        """Return the tracked objects that are saved here. Logical ranks save what belongs to each of them."""
        return self.tracked.common if self._is_logical else self.tracked.all

    def _restored_elsewhere(self) -> list[Any]:
        """Return the objects that the walk has to leave alone."""
        objects = list(randomness.GLOBAL.values())
        for part in self.tracked.parts():
            objects += part.managed()
        if self._is_logical:
            objects += [adapter.target for adapter in self.tracked.per_rank.values()]
        return objects

    @contextlib.contextmanager
    def view(self, *, at_end: bool = False) -> Iterator[BoundaryObjects]:
        """Give the script's objects as they are at this boundary. With `at_end`, the loop may be over."""
        self._before_look()
        passing_on = [stage for stage, _ in self.stages() if statements.only_passes_on(stage)]
        with self._scopes.running(at_end=at_end, generators=passing_on, whole=self._waiting()) as running:
            naming.follow(self.tracked, running, self._variables)
            self_saving = [stage for stage, saves_itself in self.stages() if saves_itself]
            if self.keeps_generators:  # Between two passes it is no more the walk's than in one.
                self._self_saving |= set(self.baseline.index.among({id(one): one for one in self_saving}))
                self_saving += [node.get() for node in self._self_saving]
            yield BoundaryObjects(self.baseline, running, self.ignored, self_saving)

    def generators(self) -> generators.ByPath:
        """Return the generators that a resume makes again, by their paths. A held loop's own has its pass."""
        if not self.keeps_generators:
            return {}
        by_path = {tuple(node.path): node.get() for node in self._generator_nodes}
        by_path |= {path: value for path, value in self.placed().items() if type(value) is GeneratorType}
        of_stages = self._of_stages()
        return {path: value for path, value in by_path.items() if id(value) not in of_stages}

    def _waiting(self) -> list[Any]:
        suspended = (inner for outer in self.generators().values() for inner in generators.waiting(outer))
        return list(dict.fromkeys(suspended))

    def _of_stages(self) -> set[int]:
        """Return the ids of the stages in use, of their attributes, and of the iterators that those wrap."""
        stages = [stage for stage, _ in self.stages()] + [node.get() for node in self._last_stages]
        parts = stages + [part for stage in stages for part in getattr(stage, "__dict__", {}).values()]
        for part in parts:  # It grows meanwhile.
            parts += wrapping.wrapped_by(part)
        return set(map(id, parts))

    # The objects that the code between two loops' heads has made

    @property
    def places(self) -> ObjectGraph:
        """The objects that the loop had made when its innermost level began."""
        return self._places[max(self._places)] if self._places else ObjectGraph()

    def note_places(self, depth: int, places: ObjectGraph) -> None:
        """Take note of the new objects at the start of a loop. A resume makes them again, and fills them in place."""
        if self.keeps_generators:
            _add_hidden_data(places)
        self._places[depth] = places
        stages = {id(stage): stage for stage, _ in self.stages()}
        self._last_stages = self.baseline.index.among(stages) + places.among(stages)

    def forget_places(self, depth: int) -> None:
        """Drop the places of the loops from this depth on, and the names that were given at their starts."""
        self._places = {outer: places for outer, places in self._places.items() if outer < depth}
        for name in [name for name, given_at in self._named_at.items() if given_at >= depth]:
            del self._named_at[name]
            self._variables.pop(name, None)
            self.tracked.drop_automatic([name])

    def name_new(self, depth: int) -> bool:
        """Name the models and optimizers that an outer loop has made, as for each fold. Return whether it had any."""
        tracked = self.tracked
        new = (node for node in self.places.nodes if node.kind is not Kind.NOT_SAVED)
        optimizers = {id(node.get()) for node in new if issubclass(node.cls, torch.optim.Optimizer)}
        if not optimizers or optimizers <= {id(part.target) for part in tracked.parts()}:
            return False
        before = set(tracked.objects)
        with self._scopes.running(at_end=False) as running:
            self._variables |= naming.name_others(tracked, running, self.ignored)
        self._named_at |= dict.fromkeys(tracked.objects.keys() - before, depth)
        return tracked.objects.keys() != before

    def placed(self) -> dict[tuple[str, ...], Any]:
        """Return the objects noted at the loops' starts that still exist, by their paths."""
        placed = {}
        for depth, places in reversed(self._places.items()):
            for node in places.nodes:
                value = node.get()
                if value is not None and not self.baseline.index.node_of(value):
                    root, *steps = node.path
                    placed[("+" * (depth - 1) + root, *steps)] = value
        return placed

    def is_older(self, value: object, depth: int) -> bool:
        """Return whether the object was there before the code ahead of the loop at this depth ran."""
        graphs = [self.baseline.index, *(places for outer, places in self._places.items() if outer < depth)]
        return any(graph.node_of(value) for graph in graphs)

    def self_saving_paths(self) -> list[str]:
        """Return the names of the set-up's loaders whose insides are left to their `state_dict`."""
        return sorted("".join(node.path) for node in self._self_saving if node.kind is not Kind.NOT_SAVED)

    def path_of(self, value: object) -> str | None:
        """Return a name for an object of the set-up that holds in every attempt."""
        node = self.baseline.index.node_of(value)
        return "".join(node.path) if node else None

    def known(self, replaced: Collection[int]) -> Known:
        """Return what a table need not store. `replaced` is what `Baseline.hash_all` has returned."""
        # An object goes by its place at the outermost start that has it, which is where a resume makes it.
        places = {id(value): (value, list(path)) for path, value in self.placed().items()}
        return Known(self.baseline.index, replaced, (), places, self.markers)

    # Saving

    def capture(self, state: State, *, at_end: bool, hash_all: bool) -> list[Finding]:
        """Add the tracked objects and all changes to `state`, and return a finding for each thing that it lacks.

        Without `hash_all`, the caller has to call `changed_late`.
        """
        self.baseline.let_go(self.baseline.index.nodes)
        with self.view(at_end=at_end) as view:
            replaced = self.baseline.hash_all(but=() if hash_all else self.baseline.late)
            owned = set(map(id, self.tracked.parameters().values()))
            writer = TableWriter(state, OBJECTS, replace(self.known(replaced), owned=owned))
            self.tracked.capture(
                self.named().values(),
                lambda value, path: {"object": writer.write(path, [value], whole=True)},
                state,
            )
            changes = view.changes(owned_by(state))
            written, left_out = entries.write(writer, changes)
            layouts = set_layouts(writer, view, written)
        self.bulkiest = _bulkiest(writer, state)
        if self._is_logical:
            _add_digests(written, writer.blocks, state)
        state.trees[OBJECTS] = {
            "blocks": writer.blocks,
            "entries": written,
            "sets": layouts,
            "borrowed": sorted(state.borrowed),
        }
        state.add(SETUP, self.setup.digests((change.node, change.slot) for change in changes))
        state.add(DEADLINES, self.setup.seconds_ahead)
        state.add(GENERATORS, generators.places(self.generators()))
        state.add(TEXTS, self._texts)
        state.add(NUMBERS, self._numbers)
        problems = {
            name_of_slot(entry["path"], entry["slot"]): f"cannot be stored: {why}." for entry, why in left_out
        }
        problems |= self._unseen(view, writer.lost)
        problems |= self._watched.changed(view.nodes)
        if not at_end and self._misses_optimizers(writer):
            problems["the optimizer"] = (
                "steps, but none of the script's variables leads to it, so it is not saved."
            )
        return [Finding(Found.UNSEEN, f"{name} {text}", name) for name, text in problems.items()]

    def _misses_optimizers(self, writer: TableWriter) -> bool:
        """Return whether optimizers step, and the checkpoint has none of them. A library may keep them to itself."""
        if not self.stepped or self.tracked.has_optimizer():
            return False
        return not any(self.baseline.index.node_of(one) or writer.has(one) for one in self.stepped)

    def changed_late(self) -> Callable[[], bool]:
        """Return a check, for another thread, of the objects that `capture` took to be unchanged without looking."""
        baseline = self.baseline
        return lambda: bool(baseline.check(baseline.late))

    def _unseen(self, view: BoundaryObjects, lost: Iterable[tuple[str, Any, bool]]) -> dict[str, str]:
        """Return a sentence for each object whose state no checkpoint can hold, by its name."""
        of_stages = self._of_stages() | set(map(id, self._waiting()))
        by_id = {}
        for node in (*view.nodes, *self.places.nodes):
            is_file = node.kind is Kind.LINK and kinds.is_file(node.cls)
            if node.parent and (is_file or node.kind in (Kind.UNSEEN, Kind.NATIVE)):
                value = node.get()
                why = None if value is None or id(value) in of_stages else unseen.why(value)
                if why:
                    by_id[id(value)] = name_of(node.path).rpartition(" .")[2], f"is {why}"
            for value in node.closed:
                why = unseen.why(value)
                if why:
                    by_id[id(value)] = name_of(node.path), f"holds {why}"
        for name, value, has_place in lost:
            why = None if id(value) in of_stages else unseen.why(value, is_lost=not has_place)
            if why:
                by_id.setdefault(id(value), (name, f"holds {why}"))
        return dict(by_id.values())


def _add_hidden_data(index: ObjectGraph) -> None:
    """Add the loaders that only generators have, and what is inside loaders that are not looked into."""
    index.add_from_generators()
    for node in [node for node in index.nodes if issubclass(node.cls, torch.utils.data.DataLoader)]:
        name = f".{name_of(node.path)}"
        loader = vars(node.get())
        parts = randomness.find(
            {part: loader.get(part) for part in ("generator", "sampler", "batch_sampler")}, name
        )
        parts |= {f"{name}.{part}": loader.get(part) for part in ("dataset", "collate_fn")}
        index.add({name: part for name, part in parts.items() if not index.node_of(part)})


def _find_unnamed(index: ObjectGraph, named: set[int]) -> Callable[[type], dict[str, Any]]:
    """Return the function for `Registry.unnamed`. `named` has the ids of the parameters that have a name."""
    nodes: dict[type, dict[str, Node]] = {}
    for cls in (torch.nn.Parameter, torch.optim.Optimizer):
        of_class = (node for node in index.nodes if issubclass(node.cls, cls))
        nodes[cls] = {name_of(node.path): node for node in of_class if id(node.get()) not in named}
    return lambda cls: {name: node.get() for name, node in nodes[cls].items() if node.get() is not None}


def _bulkiest(writer: TableWriter, state: State) -> tuple[str, int] | None:
    """Return the name and bytes of a container that makes up most of a large checkpoint, if there is one."""
    for name, size in writer.sizes.most_common(1):
        if size > _WORTH_NAMING_BYTES and 2 * size > sum(map(digests.size_of, state.tensors.values())):
            return name, size
    return None


def set_layouts(writer: TableWriter, view: BoundaryObjects, written: list[entries.Entry]) -> Any:
    """Write the hash tables of the sets that were stored, and return their column."""
    nodes = (view.find(entry["path"]) for entry in written if entry["slot"] == ITEMS)
    return writer.set_layouts(node.get() for node in nodes if node)


def _add_digests(written: list[entries.Entry], blocks: list[dict[str, Any]], state: State) -> None:
    """Give each entry a digest, so that a resize can name what differs between the processes."""
    for entry in written:
        label = f"{OBJECTS}/{name_of_slot(entry['path'], entry['slot'])}"
        own = {name: tensor for name, tensor in state.tensors.items() if name.partition("#")[0] == label}
        first, end = entry.get("blocks", (0, 0))
        text = json.dumps([entry, blocks[first:end], list(tensors.fingerprint_all(own).values())])
        entry["digest"] = digests.of_bytes(text.encode())
