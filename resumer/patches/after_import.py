"""Patch a module when the script imports it. Importing it for the script would take time, and change its order."""

from __future__ import annotations

import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType

from resumer.patches import base


def install(name: str, patch: Callable[[ModuleType], object]) -> base.Undo:
    """Call `patch` with the module of this name: now if it is imported, or else as soon as it is."""
    if name in sys.modules:
        patch(sys.modules[name])
        return lambda: None
    finder = _Finder(name, patch)
    sys.meta_path.insert(0, finder)
    return lambda: sys.meta_path.remove(finder)


class _Finder:
    """Find one module through the finders that follow, and have its loader call the patch after the module has run."""

    def __init__(self, name: str, patch: Callable[[ModuleType], object]) -> None:
        self._name = name
        self._patch = patch

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != self._name:
            return None
        following = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in following if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader and not isinstance(spec.loader, type):  # A class loads all built-in modules.
            load = spec.loader.exec_module

            def load_and_patch(module: ModuleType) -> None:
                load(module)
                self._patch(module)

            spec.loader.exec_module = load_and_patch  # type: ignore[method-assign]
        return spec
