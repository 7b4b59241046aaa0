"""Find the files that a child program has made, by comparing a few folders before and after it.

Those are the given folders, and the paths in its command that do not exist yet. All of the workdir would also show
what the user and other runs make meanwhile.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import subprocess
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from resumer.files import calls
from resumer.patches import base

_BETWEEN_WORDS = re.compile(r"""[\s"'<>|&;=\0]+""")


class _Comparison:
    def __init__(self, command: Any, workdir: Any, folders: Iterable[str]) -> None:
        parts = command if isinstance(command, (list, tuple)) else [command]
        words = [word for part in map(os.fsdecode, parts) for word in (part, *_BETWEEN_WORDS.split(part))]
        with calls.below():
            start = os.fsdecode(workdir or ".")
            named = {os.path.realpath(os.path.join(start, word)) for word in words if "\0" not in word}
            self._present = set(filter(os.path.lexists, named))
            self._roots = {*folders, *map(_first_absent, named - self._present)}
            self._before = self._listing()

    def _listing(self) -> set[str]:
        paths = set(filter(os.path.lexists, self._roots))
        for root in self._roots:
            for folder, folders, names in os.walk(root):
                paths.update(os.path.join(folder, name) for name in (*folders, *names))
        return paths

    def new_paths(self) -> list[str]:
        """Return what has appeared. If a path in the command has gone, that may be the user's file, moved."""
        with calls.below():
            return sorted(self._listing() - self._before) if all(map(os.path.lexists, self._present)) else []


def _first_absent(path: str) -> str:
    while not os.path.lexists(os.path.dirname(path)):
        path = os.path.dirname(path)
    return path


def install(folders: Callable[[], Iterable[str]], on_made: Callable[[list[str]], None]) -> base.Undo:
    """Call `on_made` after each child that this process has waited for."""
    system = os.system
    start = subprocess.Popen.__init__
    wait = subprocess.Popen.wait
    running: weakref.WeakKeyDictionary[Any, _Comparison] = weakref.WeakKeyDictionary()

    @functools.wraps(system)
    def system_and_compare(command: Any) -> int:
        comparison = _Comparison(command, None, folders())
        status = system(command)
        on_made(comparison.new_paths())
        return status

    @functools.wraps(start)
    def start_and_list(child: Any, args: Any, *more: Any, **options: Any) -> None:
        with contextlib.suppress(TypeError):  # Popen says better what is wrong with the command.
            running[child] = _Comparison(args, options.get("cwd"), folders())
        start(child, args, *more, **options)

    @functools.wraps(wait)
    def wait_and_compare(child: Any, timeout: float | None = None) -> int:
        status = wait(child, timeout)
        comparison = running.pop(child, None)
        if comparison:
            on_made(comparison.new_paths())
        return status

    undo = contextlib.ExitStack()
    undo.callback(base.replace(os, "system", system_and_compare))
    undo.callback(base.replace(subprocess.Popen, "__init__", start_and_list))
    undo.callback(base.replace(subprocess.Popen, "wait", wait_and_compare))
    return undo.close
