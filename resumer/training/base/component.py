"""A component is one kind of state. It has both halves: what goes into a checkpoint, and how that comes back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from resumer.checkpoint.format.encode import State
from resumer.training.base.saved import SavedState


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
