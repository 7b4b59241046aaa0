"""The loops that a rank holds: edit their files, and tell at run time whether a loop is one of the training's."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NoReturn

from resumer.cpython import frames
from resumer.porting import edit, importing, source, stacks
from resumer.porting.source import Project, Statement
from resumer.porting.stacks import Stack
from resumer.rundir.loops import Loop, Loops, Role


class HeldLoops:
    """`on_lost` is called for a recorded loop that its file no longer has."""

    def __init__(self, record: Loops, project: Project, on_lost: Callable[[Loop], NoReturn]) -> None:
        self.record = record
        self._project = project
        self._on_lost = on_lost
        self._loops: dict[Statement, Loop] = {}
        """The recorded loop that each edited statement is."""
        self._files: set[str] = set()
        self._outer = {loop for nest in record.nests for loop in nest if loop.role == "epochs"}

    def install(self) -> None:
        loops = self.record.all
        for loop in loops:
            if loop.is_installed:
                frames.script_packages.add(loop.file.partition("/")[0].removesuffix(".py"))
        if loops:
            importing.install({os.path.basename(loop.file) for loop in loops}, self._edited)

    def _edited(self, path: str) -> str | None:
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
        return self.begins_a_nest([self._loops[one] for one in running if one in self._loops])
