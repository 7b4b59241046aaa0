"""The loops that a rank holds: compile their files with the edit, and tell at run time whether to hold a loop."""

from __future__ import annotations

import gc
import importlib.machinery
import os
import runpy
import sys
import types
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any, NoReturn

from resumer.cpython import frames
from resumer.patches import base
from resumer.porting import edit, source, stacks
from resumer.porting.source import Project, Statement
from resumer.porting.stacks import Stack
from resumer.rundir.loops import Loop, Loops, Role


class HeldLoops:
    """The recorded loops of one rank. `on_lost` is called for one that its file no longer has."""

    def __init__(self, record: Loops, project: Project, on_lost: Callable[[Loop], NoReturn]) -> None:
        self.record = record
        self._project = project
        self._on_lost = on_lost
        self._loops: dict[Statement, Loop] = {}
        """The recorded loop that each edited statement is."""
        self._files: set[str] = set()
        self._outer = {loop for nest in record.nests for loop in nest if loop.role == "epochs"}

    def install(self) -> None:
        """Have the loops' files compiled with the edit from now on."""
        loops = self.record.all
        for loop in loops:
            if loop.is_installed:
                frames.script_packages.add(loop.file.partition("/")[0].removesuffix(".py"))
        if loops:
            _compile_edited({os.path.basename(loop.file) for loop in loops}, self._edited)

    def _edited(self, path: str) -> str | None:
        """Return a file's text with the edit, or None if it has no recorded loop."""
        name, is_installed = self._project.name_of(path)
        roles: dict[Statement, Role] = {}
        for loop in self.record.all:
            if (loop.file, loop.is_installed) == (name, is_installed):
                statement = source.read(path).find(loop)
                if statement is None or not edit.is_possible(statement):
                    self._on_lost(loop)
                self._loops[statement] = loop
                roles[statement] = "epochs" if loop in self._outer else loop.role
        if not roles:
            return None
        self._files.add(path)
        if is_installed:
            frames.edited_libraries[name] = path
        return edit.edited(source.read(path), roles)

    def describe(self, statement: Statement) -> Loop:
        """Return a statement as the record has it, or would have it."""
        return self._loops.get(statement) or self._project.describe(statement)

    def begins_a_nest(self, loops: list[Loop]) -> bool:
        return any(nest[: len(loops)] == loops for nest in self.record.nests)

    def wants(self, stack: Stack) -> bool:
        """Return whether to hold the loop that the innermost frame is entering.

        The same statement may also serve an evaluation. It is held only inside the loops that it was found in.
        """
        entering = stacks.around(stack[-1])[-1:] if stack[-1].code.co_filename in self._files else []
        if not entering or entering[0] not in self._loops or self.record.named:
            return True  # The user has named it, or has written the call.
        in_edited_files = (place for place in stack if place.code.co_filename in self._files)
        running = (statement for place in in_edited_files for statement in stacks.around(place))
        return self.begins_a_nest([self._loops[loop] for loop in running if loop in self._loops])


def _compile_edited(names: Collection[str], text_of: Callable[[str], str | None]) -> None:
    """Compile some files from another text than they have, however the program comes to run them.

    `text_of` is asked about each file that has one of these base names. It returns None to leave a file as it is.
    """
    get_plain_code = importlib.machinery.SourceFileLoader.get_code

    def code_of(path: str) -> types.CodeType | None:
        text = text_of(path) if os.path.basename(path) in names else None
        if text is None:
            return None
        with warnings.catch_warnings():  # Python shows a library's only once, as it is installed.
            warnings.simplefilter("ignore")
            return compile(text, path, "exec", dont_inherit=True)

    def get_code(loader: Any, name: str) -> types.CodeType | None:
        return code_of(loader.path) or get_plain_code(loader, name)

    def compile_script(source: bytes, path: str, mode: str) -> Any:
        return code_of(path) or compile(source, path, mode, dont_inherit=True)

    base.replace(importlib.machinery.SourceFileLoader, "get_code", get_code)
    vars(runpy)["compile"] = compile_script  # `run_path` uses no loader.
    for module in list(sys.modules.values()):
        path = vars(module).get("__file__") if type(module) is types.ModuleType else None
        code = code_of(path) if isinstance(path, str) else None
        if code:
            _renew_functions(module, code)


def _renew_functions(module: types.ModuleType, code: types.CodeType) -> None:
    """Give new code to the functions of a module that the fork server has imported already."""
    by_place = {(inner.co_name, inner.co_firstlineno): inner for inner in _codes_in(code)}
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()  # Frozen objects cannot be searched.
    for function in gc.get_referrers(vars(module)):
        if type(function) is types.FunctionType and function.__code__.co_filename == code.co_filename:
            old = function.__code__
            if not old.co_name.startswith("<"):  # Several lambdas may share a line, and none has a loop.
                function.__code__ = by_place.get((old.co_name, old.co_firstlineno), old)
    if was_frozen:
        gc.freeze()


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from _codes_in(constant)
