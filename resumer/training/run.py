"""`resumer.start` and the `run` object: all that a training script sees."""

from __future__ import annotations

import contextlib
import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from resumer.errors import InputError
from resumer.job import values
from resumer.job.spec import CHANGES
from resumer.rundir.records import Identity, Settings
from resumer.training import metrics, tracer
from resumer.training.bootstrap import open_session
from resumer.training.coordination.vote import SaveRequest
from resumer.training.counting import Turns
from resumer.training.data.base import Source
from resumer.training.data.choose import source_for
from resumer.training.loop import Loop
from resumer.training.reduction.logical_ranks import LogicalRanks
from resumer.training.session import Session
from resumer.training.state import gradients

T = TypeVar("T")

_current: Run | None = None


def current() -> Run | None:
    """For the adapters, which join a run that the script has started by itself."""
    return _current


def start(
    seed: int | None = None,
    *,
    run_dir: str | os.PathLike[str] | None = None,
    deterministic: bool = False,
    exact_reduction: bool = True,
    allow_changes: Sequence[str] = (),
    every: str = "10m",
    keep: int = 3,
    logical_ranks: int | None = None,
    resize: str = "refuse",
) -> Run:
    """Join the process group if need be, seed, check the newest checkpoint, and arm the stop signals.

    Call it once, on every rank, before building the model. `run_dir`, `every`, `keep`, `logical_ranks` and
    `resize` serve a script under bare `python` or `torchrun`. Under `resumer submit` the job file sets them.
    """
    global _current
    if _current:
        raise InputError(
            "resumer.start was called twice in this process. Pass the first `run` around instead."
        )
    cadence = _parsed("every", values.every, every)
    allowed = [allow_changes] if isinstance(allow_changes, str) else allow_changes
    settings = Settings(
        every_seconds=cadence.seconds,
        every_steps=cadence.steps,
        keep=_parsed("keep", values.positive, keep),
        allow_changes=[
            _parsed("allow_changes", lambda t: values.choice(t, *CHANGES), each) for each in allowed
        ],
        logical_ranks=None
        if logical_ranks is None
        else _parsed("logical_ranks", values.positive, logical_ranks),
        resize=_parsed("resize", lambda t: values.choice(t, "refuse", "inexact"), resize),
    )
    if seed is not None and not (hasattr(seed, "__index__") and 0 <= (seed := operator.index(seed)) < 2**64):
        raise InputError(f"seed is {seed!r}, but must be a whole number from 0 to 2**64 - 1.")
    if deterministic:
        _use_deterministic_kernels()
    script = Path(os.path.abspath(sys.argv[0] if sys.argv and os.path.isfile(sys.argv[0]) else "run"))
    folder = Path(os.path.abspath(run_dir)) if run_dir else script.parent / "runs" / script.stem
    _current = Run(*open_session(folder, seed, settings, exact_reduction))
    return _current


def _parsed(name: str, parse: Callable[[str], T], given: object) -> T:
    try:
        return parse(str(given))
    except ValueError as error:
        raise InputError(f"resumer.start got {name}={given!r}, but {error}.") from None


def _use_deterministic_kernels() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.deterministic = True


class Run:
    """Made by `resumer.start`."""

    def __init__(self, session: Session, identity: Identity) -> None:
        self._session, self._loop = session, Loop(session)
        self._id, self._resumed = identity.id, session.restorer is not None
        self._loop.observer = tracer.observer(session)
        if count := session.settings.logical_ranks:
            session.logical = LogicalRanks(count, session, self._loop.observer)

    @property
    def step(self) -> int:
        """Finished turns of the inner loop, over all attempts."""
        return self._session.step

    @property
    def batch(self) -> int:
        """The number of the current batch in its pass, from 0."""
        return self._loop.place.turn or 0

    @property
    def rank(self) -> int:
        return self._session.group.rank

    @property
    def world_size(self) -> int:
        return self._session.group.size

    @property
    def device(self) -> torch.device:
        return self._session.group.device

    @property
    def dir(self) -> Path:
        return self._session.run.path

    @property
    def id(self) -> str:
        """The same in every attempt: the id to give to an experiment tracker."""
        return self._id

    @property
    def resumed(self) -> bool:
        """Whether this attempt goes on from a checkpoint."""
        return self._resumed

    def track(self, /, **objects: object) -> None:
        """Save and restore these. Whatever turns out to differ by rank is stored for each rank."""
        self._track(objects, per_rank=False)

    def track_per_rank(self, /, **objects: object) -> None:
        """As `track`, for state that belongs to one rank, or to one logical rank."""
        self._track(objects, per_rank=True)

    def _track(self, objects: dict[str, object], per_rank: bool) -> None:
        if self._loop.in_turn:
            raise InputError(
                f"{', '.join(objects)} is tracked inside the inner loop, where a resume could not restore it in "
                "time. Track it before the loop, or at the start of every epoch."
            )
        self._session.tracked.add(objects, per_rank=per_rank)

    def epochs(self, count: int) -> Iterator[int]:
        """`range(count)`, from the epoch that the run is in."""
        return self._loop.epochs(_count("epochs", count))

    def steps(self, count: int) -> Turns[int]:
        """`range(count)`, from where this loop had got to. For scripts with no loader."""
        self._require_elastic(False)
        return self._turns(Source(_count("steps", count)))

    def batches(self, loader: Iterable[T], *, elastic: bool = False) -> Turns[Any]:
        """One pass over the loader, from where this pass had got to.

        With `elastic`, each item holds the batches of this process's logical ranks, to be gone through in turn.
        """
        self._require_elastic(elastic)
        logical = self._session.logical
        return self._turns(logical.source_for(loader) if logical else source_for(loader))

    def _require_elastic(self, elastic: bool) -> None:
        if elastic and not self._session.logical:
            raise InputError("elastic=True needs a logical world size. Set logical_ranks in the job file.")
        if self._session.logical and not elastic:
            raise InputError(
                "the job has logical_ranks, so its loop must be run.batches(loader, elastic=True)."
            )

    def _turns(self, source: Source) -> Turns[Any]:
        loop = self._loop
        return Turns(loop.turns(source), source.length, lambda: loop.skipped, self._session.reporter.inexact)

    def log(self, /, **values: object) -> None:
        """Record rank 0's values for the step that this turn completes. Never waits for the device."""
        session, checked = (
            self._session,
            {name: metrics.scalar(name, value) for name, value in values.items()},
        )
        if session.logical and session.logical.current:
            return  # Of the shares, logical rank 0 speaks.
        if self._loop.in_turn:
            self._loop.observer.logged(values)
        # Until the restore is complete, the code that runs has run before, and its values are recorded.
        if self.rank == 0 and session.reporter.live:
            session.reporter.metrics.add(session.step + self._loop.in_turn, checked)

    def save(self, *, wait: bool = False) -> None:
        """Ask for a checkpoint at the end of this turn. With `wait`, the next turn starts after its commit."""
        if self._loop.is_over:
            self._loop.save_now()
        elif not self._session.restorer:
            self._session.asked |= (
                SaveRequest.SAVE | SaveRequest.NOW | (SaveRequest.WAIT if wait else SaveRequest.NONE)
            )

    @contextlib.contextmanager
    def local_gradients(self) -> Iterator[dict[str, torch.Tensor]]:
        """Around `backward`: fills the dict with copies of this rank's gradients, before DDP reduces them."""
        found: dict[str, torch.Tensor] = {}
        parameters = self._session.tracked.parameters()
        with gradients.recording(parameters, lambda name, grad: found.update({name: grad.detach().clone()})):
            yield found


def _count(what: str, count: Any) -> int:
    if not hasattr(count, "__index__") or count < 0:
        raise InputError(f"run.{what} needs a whole number, 0 or more, but got {count!r}.")
    return operator.index(count)
