"""The script's running functions and modules, from whose variables all its objects are found."""

from __future__ import annotations

import collections
import contextlib
import re
from collections.abc import Iterable, Iterator

from resumer.cpython import frames
from resumer.snapshot.contents import Scope
from resumer.snapshot.graph import Node, ObjectGraph

_STEP = re.compile(r"\[[^\]]*\]|[^.\[\]]+")
_PREFIXES = ("", ".", "._modules:", "._parameters:", "._buffers:")


class Scopes:
    """Each has a name that is the same in every attempt, and ends with a space."""

    def __init__(self) -> None:
        self._known: dict[str, Scope] = {}

    @contextlib.contextmanager
    def running(self, *, at_end: bool) -> Iterator[dict[str, Scope]]:
        """Innermost first, and then the modules that their functions are from."""
        found: dict[str, Scope] = {}
        counts: collections.Counter[str] = collections.Counter()
        running = frames.script_frames()
        for frame in reversed(running):
            name = module = str(frame.f_globals.get("__name__"))
            if frame.f_locals is not frame.f_globals:
                name = f"{module}.{frame.f_code.co_name}"
                counts[name] += 1
                name += f"#{counts[name]}" * (counts[name] > 1)
            scope = self._scope(f"{name} ", frame.f_globals if name == module else None)
            scope.frame, scope.at_end = frame, at_end
            found = {scope.name: scope, **found}
        for frame in running:
            name = f"{frame.f_globals.get('__name__')} "
            found.setdefault(name, self._scope(name, frame.f_globals))
        try:
            yield found
        finally:
            for scope in found.values():
                scope.frame = None

    def _scope(self, name: str, namespace: dict[str, object] | None) -> Scope:
        return self._known.setdefault(name, Scope(name, namespace))


def covers(names: Iterable[str], name: str) -> bool:
    """Whether this is one of the names, or inside one."""
    return any(name == each or name.startswith((f"{each}.", f"{each}[")) for each in names)


def resolve(index: ObjectGraph, name: str) -> Iterator[tuple[Node, str]]:
    """Each owner and step that a name such as `model.layers[0].cache` may mean."""
    *way, last = _STEP.findall(name) or [""]
    nodes = [root for key, root in index.roots.items() if key.endswith(" ")]
    for step in way:
        nodes = [node.children[each] for node in nodes for each in _spellings(step) if each in node.children]
    return ((node, each) for node in nodes for each in _spellings(last))


def _spellings(step: str) -> list[str]:
    return [prefix + step for prefix in _PREFIXES] + [f"._modules:{step.strip('[]')}"]
