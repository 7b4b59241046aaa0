"""A component is one kind of state. It has both halves: what goes into a checkpoint, and how that comes back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from resumer.checkpoint.format.trees import State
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
    def setup_may_differ(self) -> bool:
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


class OpenPass(Protocol):
    """What a save needs to know of the pass that is under way. The `Source` of `training.data` implements it."""

    loader: Any
    signature: dict[str, int | None]

    def position(self) -> dict[str, Any]: ...


@dataclass
class Capture:
    """The state at one boundary. Its tensors are views of live memory."""

    step: int
    common: State
    """The state that is expected to be the same on all ranks. What is not gets stored for each."""
    own: Mapping[int, State]
    """The rest of the state, by the rank or logical rank that it belongs to."""
    has_logical_ranks: bool = False
    source: OpenPass | None = None
    """None at the end of a loop. Otherwise its next batch is fetched before this is saved."""
    is_routine: bool = False
    """The save may be dropped and made again, which allows for checks beside training."""
    has_stepped: bool = True
    """An optimizer's hooks ran in this iteration. In a CUDA graph they do not, so no copy can wait."""
    changed_late: Callable[[], bool] = bool
    """Hashes the large objects that were taken to be unchanged, and says whether one is not."""
    is_spoiled: Callable[[], bool] = bool
    """Says whether it is of no use, as when fetching the next batch has changed a tensor too large to copy."""
    notes: dict[str, Any] = field(default_factory=dict)
    """Fields of the manifest. Only rank 0's count."""
    seconds: float = 0.0
    """How long it took to make."""

    @property
    def of_process(self) -> State:
        """Return where the process's own state goes. With logical ranks, every process has the same."""
        return self.common if self.has_logical_ranks else next(iter(self.own.values()))


class Component(Protocol):
    """Saves and restores one kind of state, on the training thread.

    It stores its state under names that start with a dot, and never change.
    """

    def collect(self, capture: Capture) -> None:
        """Add this rank's state to the capture. It must not wait for another rank."""

    def restore(self, saved: SavedState) -> None:
        """Put the state back. Collective, and may be called again. An import or an older format may lack it."""
