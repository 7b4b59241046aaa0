"""The checkpoint that a rank restores, as its components see it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from resumer.checkpoint.format.encode import State
from resumer.errors import Refused
from resumer.rundir import findings
from resumer.rundir.findings import Found
from resumer.rundir.layout import RunDir
from resumer.training.base.loader import CheckpointLoader
from resumer.training.records.reporter import Reporter

DATA = ".data"


class SavedState:
    """Gives each component its records, and says how this attempt differs from the one that saved them."""

    def __init__(
        self, loader: CheckpointLoader, run: RunDir, reporter: Reporter, allow_changes: list[str]
    ) -> None:
        self.loader = loader
        self.run = run
        self.allow_changes = allow_changes
        self.manifest = loader.checkpoint.manifest
        self.is_import = bool(self.manifest.started_with.get("imported"))
        self.live = State()
        """The state of the named objects, once they are restored."""
        self.fingerprints: Mapping[str, list[int]] | None = None
        """The fingerprints of `live`, if they are known."""
        self._reporter = reporter
        self.identity = loader.group.on_first(run.identity)

    def has(self, name: str) -> bool:
        return name in self.loader.index.trees

    def get(self, name: str) -> Any:
        """Return a small record, which this rank reads alone, or None if there is none."""
        return self.loader.small(name) if self.has(name) else None

    @property
    def at_end(self) -> bool:
        """Return whether it was saved at the end of a loop."""
        return self.get(DATA) is None

    @property
    def has_same_processes(self) -> bool:
        return self.manifest.processes == self.loader.group.size

    @property
    def has_new_inputs(self) -> bool:
        return self._reporter.progress.changes != findings.texts(self.manifest.findings, Found.CHANGED)

    @property
    def is_set_up_anew(self) -> bool:
        """Return whether the script has a reason to build other things than before."""
        origin = self.identity.forked_from
        is_branch = not self.manifest.attempt and (origin is None or origin.changed)  # An import, or a fork
        return self.has_new_inputs or not self.has_same_processes or is_branch


def changed(what: str, old: object, new: object) -> str:
    """Describe a change, as in "batch size changed from 8 to 16"."""
    return f"{what.replace('_', ' ')} changed from {old} to {new}"


def refuse_change(what: str, old: object, new: object, run: RunDir) -> Refused:
    """Return the error for a change that `allow_changes` does not list."""
    return Refused(
        f"{run.path} cannot go on as the same run: its {changed(what, old, new)}.\n"
        f"Change it back, accept it with `allow_changes: [{what}]`, or pass --fresh to start a new run."
    )
