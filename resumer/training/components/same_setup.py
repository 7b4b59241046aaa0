"""See to it that a later attempt's set-up is the same as the first one's, and report where it is not.

A restore sets only what the loop has changed. All else is as this attempt's set-up has built it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from resumer import files
from resumer.checkpoint.format.encode import State
from resumer.snapshot import contents, output_names, scopes
from resumer.snapshot.graph import Node, name_of
from resumer.training.base.saved import SavedState
from resumer.training.state.changes import Changes

SETUP = ".setup"
DEADLINES = ".deadlines"
TEXTS = ".texts"
NUMBERS = ".numbers"

Slots = Iterable[tuple[Node, str]]


class SameSetup:
    """The records of the set-up that each checkpoint has."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._texts: list[list[Any]] = []
        self._numbers: list[list[Any]] = []

    def note(self) -> None:
        """Record the texts and numbers of the baseline that has just been taken."""
        changes = self._changes
        index = changes.baseline.index
        self._texts = output_names.record(index, changes.names_of_run)
        self._numbers = changes.setup.numbers(index) if changes.is_ported else []

    def add_to(self, state: State, changed: Slots) -> None:
        state.add(SETUP, self._changes.setup.digests(changed))
        state.add(DEADLINES, self._changes.setup.seconds_ahead)
        state.add(TEXTS, self._texts)
        state.add(NUMBERS, self._numbers)

    def reset(self, saved: SavedState) -> list[str]:
        """Give the set-up the names of the run's outputs, and return the variables that had others."""
        outputs = files.outputs()
        if outputs is None:  # An earlier release began the run, or it has come from a mirror.
            return self._put_numbers(saved.get(NUMBERS) or ())
        with self._changes.view(at_end=True) as view:
            replaced = output_names.put_back(view.index, saved.get(TEXTS) or (), outputs)
        return [name_of([*node.path, f".{name}"]) for node, name in replaced]

    def _put_numbers(self, saved: Iterable[list[Any]]) -> list[str]:
        """Undo what loading its own checkpoint has done to the set-up's numbers, since that could not be hidden."""
        differing = []
        with self._changes.view(at_end=True) as view:
            for path, name, value in saved:
                node = view.find(path)
                if node is None or view.is_ignored(node, f".{name}"):
                    continue
                if name in node.attributes and repr(node.attributes[name]) != repr(value):
                    contents.set_attribute(node.get(), name, value)
                    differing.append(name_of([*path, f".{name}"]))
        return differing

    def differences(self, saved: SavedState, overwritten: Slots) -> list[str]:
        """Return the variables that this set-up has built otherwise than before, and no restore has set."""
        setup = self._changes.setup
        then = saved.get(SETUP) or {}
        now = setup.digests(overwritten)
        deadlines = saved.get(DEADLINES) or {}
        differing = []
        for name in sorted(then.keys() & now.keys()):
            is_same = then[name] == now[name] or setup.has_same_time_limit(name, deadlines)
            if not is_same and not scopes.covers(self._changes.tracked.variables.names, name):
                differing.append(name)
        return differing
