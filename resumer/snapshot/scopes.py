"""Name the script's running functions and modules. All its objects are found from their variables."""

from __future__ import annotations

import collections
import contextlib
import inspect
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Set
from types import CodeType
from typing import Any

from resumer.cpython import frames, statements
from resumer.snapshot.contents import Scope
from resumer.snapshot.graph import Node, ObjectGraph

_STEP = re.compile(r"\[[^\]]*\]|[^.\[\]]+")
_PREFIXES = ("", ".", "._modules:", "._parameters:", "._buffers:")


class Scopes:
    """The scopes seen so far. Each has a name that is the same in every attempt, and ends with a space."""

    def __init__(self) -> None:
        self._known: dict[str, Scope] = {}
        self.also_live: Mapping[CodeType, Set[str]] = {}
        """Variables that count though their code will not read them again."""

    @contextlib.contextmanager
    def running(
        self, *, at_end: bool, generators: Iterable[Any] = (), whole: Iterable[Any] = ()
    ) -> Iterator[dict[str, Scope]]:
        """Give the running scopes by name: innermost first, and then the modules that their functions are from.

        Those of the `generators` that wait at a `yield` count as running, with the variables that they assign.
        So do the suspended generators in `whole`, with all their variables and iterators.
        """
        scopes: dict[str, Scope] = {}
        counts: collections.Counter[str] = collections.Counter()
        waiting = [
            one.gi_frame for one in generators if inspect.getgeneratorstate(one) == inspect.GEN_SUSPENDED
        ]
        by_frame = {generator.gi_frame: generator for generator in whole}
        running = [*by_frame, *waiting, *frames.script_frames()]
        for frame in reversed(running):
            name = module = str(frame.f_globals.get("__name__"))
            if frame.f_locals is not frame.f_globals:
                name = f"{module}.{frame.f_code.co_name}"
                counts[name] += 1
                if counts[name] > 1:
                    name += f"#{counts[name]}"
            scope = self._scope(f"{name} ", frame.f_globals if name == module else None)
            scope.frame = frame
            scope.generator = by_frame.get(frame)
            scope.at_end = at_end
            scope.only = statements.own_variables(frame.f_code) if frame in waiting else None
            scope.also_live = self.also_live.get(frame.f_code, frozenset())
            scopes = {scope.name: scope, **scopes}
        for frame in running:
            name = f"{frame.f_globals.get('__name__')} "
            scopes.setdefault(name, self._scope(name, frame.f_globals))
        try:
            yield scopes
        finally:
            for scope in scopes.values():
                scope.frame = scope.generator = None

    def _scope(self, name: str, namespace: dict[str, object] | None) -> Scope:
        return self._known.setdefault(name, Scope(name, namespace))


def covers(names: Iterable[str], name: str) -> bool:
    """Return whether `name` is one of the names, or inside one."""
    return any(name == outer or name.startswith((f"{outer}.", f"{outer}[")) for outer in names)


def resolve(graph: ObjectGraph, name: str) -> Iterator[tuple[Node, str]]:
    """Yield each owner and step that a name such as `model.layers[0].cache` may mean."""
    *way, last = _STEP.findall(name) or [""]
    nodes = [root for key, root in graph.roots.items() if key.endswith(" ")]
    for step in way:
        nodes = [
            node.children[spelling] for node, spelling in _ways(nodes, step) if spelling in node.children
        ]
    return _ways(nodes, last)


def _ways(nodes: list[Node], step: str) -> Iterator[tuple[Node, str]]:
    """Pair each node with each spelling that the graph may have for this step of a name."""
    spellings = [prefix + step for prefix in _PREFIXES] + [f"._modules:{step.strip('[]')}"]
    return itertools.product(nodes, spellings)
