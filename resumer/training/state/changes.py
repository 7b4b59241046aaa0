"""Keep the baseline of the script's objects, and give the objects that count at each boundary."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Set
from types import FrameType, GeneratorType
from typing import Any

import torch

from resumer import files
from resumer.cpython import garbage, statements, suspended, wrapping
from resumer.errors import InputError
from resumer.patches.ddp import Wrappers
from resumer.rundir.findings import Found
from resumer.rundir.layout import RunDir
from resumer.snapshot import outside, redaction, unseen
from resumer.snapshot.baseline import Baseline, BoundaryObjects, owned_by
from resumer.snapshot.graph import Node, ObjectGraph, name_of
from resumer.snapshot.kinds import Kind
from resumer.snapshot.scopes import Scopes
from resumer.snapshot.setup import Setup
from resumer.snapshot.writer import Known
from resumer.training import extensions
from resumer.training.records.reporter import Reporter
from resumer.training.state import randomness
from resumer.training.state.base import Adapter
from resumer.training.state.registry import Registry


class Changes:
    """Records one rank's objects when its loop is entered, so that what has changed in them since can be found.

    Use it only on the training thread.
    """

    def __init__(
        self,
        tracked: Registry,
        wrappers: Wrappers,
        run: RunDir,
        ignored: set[str],
        loader_parts: Callable[[], Iterable[tuple[Any, bool]]],
        before_look: Callable[[], None],
        *,
        is_logical: bool,
    ) -> None:
        self.tracked = tracked
        self._wrappers = wrappers
        self._run_dir = str(run.path)
        self._names_of_run = (self._run_dir, run.identity().id)
        self.ignored = ignored
        self.more: dict[str, object] = {}
        """Objects that count even if no variable leads to them. A framework's adapter gives them."""
        self._loader_parts = loader_parts
        """Gives the parts of the data pipelines in use, and for each whether it saves its own position."""
        self.is_ported = False
        """If true, generators that wait at a `yield` are saved too, and so are the set-up's plain numbers."""
        self.stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        """The optimizers that have stepped in this loop."""
        self._before_look = before_look
        """Brings up to date the objects that show their state only on demand."""
        self._generator_nodes: list[Node] = []
        self._self_saving: set[Node] = set()
        self.baseline = Baseline(ObjectGraph())
        self.setup = Setup(self.baseline.graph)
        self.may_have_shards = True
        """False if the tracked objects were last seen to have no DTensor in their states."""
        self._places: dict[int, ObjectGraph] = {}
        self._lasting_markers: dict[str, str] = {}
        self.watched = unseen.Watched(self.baseline.graph)
        self.is_logical = is_logical
        self._last_loader_parts: list[Node] = []
        """The loader's parts in the newest pass. An iterator that they still hold after its end is no state."""
        self._scopes = Scopes()

    @property
    def markers(self) -> dict[str, str]:
        """Text that must not be stored as it is, and what stands for it."""
        return files.temporary() | self._lasting_markers

    def enter(self) -> None:
        """Name the script's models and optimizers, and take the baseline. Call it ahead of any restore."""
        tracked = self.tracked
        self.baseline = Baseline(ObjectGraph())
        self._last_loader_parts = []
        self.stepped.clear()
        self._self_saving = set()
        self.forget_places(0)
        self._scopes.also_live = {}
        tracked.note_unnamed(())
        with self._scopes.running(at_end=True) as running:
            tracked.drop_automatic(-1)
            tracked.add(extensions.own_state.ask(None) or {}, per_rank=False)
            tracked.name_others({**self.more, **running}, self.ignored, -1)
            others = {id(value) for value in self._restored_elsewhere()}
            graph = ObjectGraph(lambda node: id(node.get()) in others)
            graph.namespaces.update(id(scope.namespace) for scope in running.values() if scope.namespace)
            graph.add({**tracked.submodules(), **running, **self.more, tracked.scope.name: tracked.scope})
            wrappers = {f".DDP wrapper {number}": ddp for number, ddp in enumerate(self._wrappers)}
            beyond = outside.roots(graph) | {
                name: ddp for name, ddp in wrappers.items() if not graph.node_of(ddp)
            }
            graph.add(wrappers | beyond)
            if self.is_ported:
                _add_hidden_data(graph)
        self._lasting_markers = redaction.markers(graph) | {self._run_dir: "\0run.dir\0"}
        self._generator_nodes = [node for node in graph.nodes if node.cls is GeneratorType]
        self.watched = unseen.Watched(graph)
        named = tracked.capture(tracked.all.values())
        self.may_have_shards = bool(named.distributed)
        is_owned = owned_by(named)
        del named  # It may hold copies.
        self.baseline = Baseline(graph, is_owned)
        tracked.note_unnamed(graph.nodes)
        whole = (value for value in tracked.objects.values() if not isinstance(value, torch.nn.Module))
        skipped = {node for node in map(graph.node_of, (*whole, *beyond.values())) if node}
        self.setup = Setup(graph, skipped, files.temporary(), self._names_of_run, with_numbers=self.is_ported)

    def keep_live(self, frame: FrameType, names: Set[str]) -> None:
        """Save these variables of a running frame, though it will not read them again."""
        self._scopes.also_live = {frame.f_code: names}

    def of_class(self, cls: Any) -> dict[str, Any]:
        """Return the objects of this class that the script had at the loop's entry, by their names."""
        nodes = (
            node
            for node in self.baseline.graph.nodes
            if issubclass(node.cls, cls) and node.kind is not Kind.NOT_SAVED
        )
        return {name_of(node.path): node.get() for node in nodes if node.get() is not None}

    def named(self) -> dict[str, Adapter]:
        """Return the tracked objects that are saved here. Logical ranks save what belongs to each of them."""
        return self.tracked.common if self.is_logical else self.tracked.all

    def _restored_elsewhere(self) -> list[Any]:
        """Return the objects that the walk has to leave alone."""
        objects = list(randomness.GLOBAL.values())
        for part in self.tracked.parts():
            objects += part.managed()
        if self.is_logical:
            objects += [adapter.target for adapter in self.tracked.per_rank.values()]
        return objects

    @contextlib.contextmanager
    def at_boundary(self, *, at_end: bool = False) -> Iterator[BoundaryObjects]:
        """Give the script's objects as they are at this boundary. With `at_end`, the loop may be over."""
        self._before_look()
        passing_on = [part for part, _ in self._loader_parts() if statements.only_passes_on(part)]
        with self._scopes.running(at_end=at_end, generators=passing_on, whole=self.waiting()) as running:
            self.tracked.follow_variables(running)
            self_saving = [part for part, saves_itself in self._loader_parts() if saves_itself]
            if self.is_ported:  # Between two passes it is no more the walk's than in one.
                self._self_saving |= set(self.baseline.graph.among({id(one): one for one in self_saving}))
                self_saving += [node.get() for node in self._self_saving]
            yield BoundaryObjects(self.baseline, running, self.ignored, self_saving)

    def generators(self) -> suspended.ByPath:
        """Return the generators that a resume makes again, by their paths. A held loop's own has its pass."""
        if not self.is_ported:
            return {}
        by_path = {tuple(node.path): node.get() for node in self._generator_nodes}
        by_path |= {path: value for path, value in self.placed().items() if type(value) is GeneratorType}
        of_loader_parts = self.ids_of_loader_parts()
        return {path: value for path, value in by_path.items() if id(value) not in of_loader_parts}

    def waiting(self) -> list[Any]:
        """Return those of `generators` that wait at a `yield`, and the ones that they wait for."""
        chains = (inner for outer in self.generators().values() for inner in suspended.waiting(outer))
        return list(dict.fromkeys(chains))

    def ids_of_loader_parts(self) -> set[int]:
        """Return the ids of the loaders' parts, of their attributes, and of the iterators that those wrap."""
        loader_parts = [part for part, _ in self._loader_parts()] + [
            node.get() for node in self._last_loader_parts
        ]
        parts = loader_parts + [
            part for owner in loader_parts for part in getattr(owner, "__dict__", {}).values()
        ]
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
        if self.is_ported:
            _add_hidden_data(places)
        self._places[depth] = places
        loader_parts = {id(part): part for part, _ in self._loader_parts()}
        self._last_loader_parts = self.baseline.graph.among(loader_parts) + places.among(loader_parts)

    def forget_places(self, depth: int) -> None:
        """Drop the places of the loops from this depth on, and the names that were given at their starts."""
        self._places = {outer: places for outer, places in self._places.items() if outer < depth}
        self.tracked.drop_automatic(depth)

    def name_new(self, depth: int) -> bool:
        """Name the models and optimizers that an outer loop has made, as for each fold. Return whether it had any."""
        tracked = self.tracked
        new = (node for node in self.places.nodes if node.kind is not Kind.NOT_SAVED)
        optimizers = {id(node.get()) for node in new if issubclass(node.cls, torch.optim.Optimizer)}
        if not optimizers or optimizers <= {id(part.target) for part in tracked.parts()}:
            return False
        with self._scopes.running(at_end=False) as running:
            return tracked.name_others(running, self.ignored, depth)

    def placed(self) -> dict[tuple[str, ...], Any]:
        """Return the objects noted at the loops' starts that still exist, by their paths."""
        placed = {}
        for depth, places in reversed(self._places.items()):
            for node in places.nodes:
                value = node.get()
                if value is not None and not self.baseline.graph.node_of(value):
                    root, *steps = node.path
                    placed[("+" * (depth - 1) + root, *steps)] = value
        return placed

    def is_older(self, value: object, depth: int) -> bool:
        """Return whether the object was there before the code ahead of the loop at this depth ran."""
        graphs = [self.baseline.graph, *(places for outer, places in self._places.items() if outer < depth)]
        return any(graph.node_of(value) for graph in graphs)

    def self_saving_paths(self) -> list[str]:
        """Return the names of the set-up's loaders whose insides are left to their `state_dict`."""
        return sorted("".join(node.path) for node in self._self_saving if node.kind is not Kind.NOT_SAVED)

    def path_of(self, value: object) -> str | None:
        """Return a name for an object of the set-up that holds in every attempt."""
        node = self.baseline.graph.node_of(value)
        return "".join(node.path) if node else None

    def known(self, replaced: Collection[int]) -> Known:
        """Return what a table need not store. `replaced` is what `Baseline.hash_all` has returned."""
        # An object goes by its place at the outermost start that has it, which is where a resume makes it.
        places = {id(value): (value, list(path)) for path, value in self.placed().items()}
        return Known(self.baseline.graph, replaced, (), places, self.markers)


@contextlib.contextmanager
def guarded_walk(reporter: Reporter) -> Iterator[None]:
    """Turn an error of the walk into a finding, so that it never ends the run.

    The walk meets arbitrary objects, which other threads may be changing.
    """
    try:
        with garbage.paused():
            yield
    except InputError:
        raise
    except Exception as error:
        text = f"the script's variables could not be looked at ({type(error).__name__}: {error})."
        reporter.found(Found.UNCHECKED, text, "variables")


def _add_hidden_data(graph: ObjectGraph) -> None:
    """Add the loaders that only generators have, and what is inside loaders that are not looked into."""
    graph.add_from_generators()
    for node in [node for node in graph.nodes if issubclass(node.cls, torch.utils.data.DataLoader)]:
        name = f".{name_of(node.path)}"
        loader = vars(node.get())
        parts = randomness.find(
            {part: loader.get(part) for part in ("generator", "sampler", "batch_sampler")}, name
        )
        parts |= {f"{name}.{part}": loader.get(part) for part in ("dataset", "collate_fn")}
        graph.add({name: part for name, part in parts.items() if not graph.node_of(part)})
