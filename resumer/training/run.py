"""The `run` object: all that a training script sees."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

from resumer.errors import InputError
from resumer.training.components.training_state import TrainingState
from resumer.training.data.base import Counting
from resumer.training.loop.iterators import LoopIterator, OpenLoops
from resumer.training.loop.outermost import Phase
from resumer.training.records import metrics
from resumer.training.save.best import Best
from resumer.training.state import gradients

T = TypeVar("T")


class Run:
    """A training run as one rank sees it: its loops and its checkpoints.

    `resumer.start` makes it. Every rank calls its methods, from the thread that trains.

    Example:
        run = resumer.start(seed=0)
        for epoch in run.epochs(10):
            for x, y in run.batches(loader):
                loss = train_step(x, y)
                run.log(loss=loss)
    """

    def __init__(
        self,
        run_id: str,
        folder: Path,
        state: TrainingState,
        loops: OpenLoops,
        best: Best,
        *,
        resumed: bool,
        patches: contextlib.ExitStack,
    ) -> None:
        self._id = run_id
        self._folder = folder
        self._resumed = resumed
        self._state = state
        self._patches = patches
        self._best = best
        self._loops = loops
        self._loop = loops.loop

    @property
    def step(self) -> int:
        """The number of finished iterations of the innermost loop, over all loops and attempts."""
        return self._loop.position.step

    @property
    def batch(self) -> int:
        """The number of the current batch in its pass over the loader, from 0."""
        return self._loop.position.iteration or 0

    @property
    def rank(self) -> int:
        """This process's rank."""
        return self._state.group.rank

    @property
    def world_size(self) -> int:
        """The number of processes."""
        return self._state.group.size

    @property
    def device(self) -> torch.device:
        """This rank's GPU, or the CPU."""
        return self._state.group.device

    @property
    def dir(self) -> Path:
        """The run directory. The script may keep files of its own in it."""
        return self._folder

    @property
    def id(self) -> str:
        """The same in every attempt: the id to give to an experiment tracker."""
        return self._id

    @property
    def resumed(self) -> bool:
        """Whether this attempt goes on from a checkpoint."""
        return self._resumed

    def track(self, /, **objects: object) -> None:
        """Give objects a name in every checkpoint, for `resumer.load` and `resumer export`.

        What the loop changes is saved without this. A tracked object is saved whole, even if nothing changes it.

        Args:
            objects: Any objects but plain numbers and text, by the name to store each under.

        Raises:
            ResumerError: A tensor in them cannot be stored, or the call is inside the innermost loop.

        Example:
            run.track(model=model, optimizer=optimizer, stats={"best": math.inf})
        """
        self._track(objects, per_rank=False)

    def track_per_rank(self, /, **objects: object) -> None:
        """As `track`, for state that belongs to one rank. With logical ranks, each has a copy of its own.

        Example:
            run.track_per_rank(replay_buffer=buffer)
        """
        self._track(objects, per_rank=True)

    def track_variables(self, *names: str) -> None:
        """As `track`, for plain variables of the calling function or module. A restore rebinds them.

        Args:
            names: Of variables, or of attributes such as "self.tokens".

        Example:
            split_seed = random.SystemRandom().randrange(2**32)
            run.track_variables("split_seed")
        """
        self._require_outside_iteration(", ".join(map(str, names)) or "every variable")
        self._state.tracked.add_variables(sys._getframe(1), names)

    def ignore(self, *names: str) -> None:
        """Declare that training does not depend on these, so they are neither saved nor checked.

        Args:
            names: As a warning or `resumer status` gives them. A name covers all that is inside it.

        Example:
            run.ignore("upload_queue", "model.cache")
        """
        if not all(isinstance(name, str) and name for name in names):
            raise InputError('run.ignore takes names as text, as in run.ignore("running_loss").')
        self._state.reporter.ignore(names)

    def _track(self, objects: dict[str, object], per_rank: bool) -> None:
        self._require_outside_iteration(", ".join(objects))
        self._state.tracked.add(objects, per_rank=per_rank)

    def _require_outside_iteration(self, what: str) -> None:
        self._loops.close_left()
        if self._loop.phase is Phase.ITERATION:
            raise InputError(
                f"{what} is tracked inside the inner loop, where a resume could not restore it in time. "
                "Track it before the loop, or at the start of every epoch."
            )

    def epochs(self, count: int | range) -> LoopIterator[int]:
        """`range(count)`, or the given range, from the epoch that the run is in. Use it for any loop that holds others.

        Loops nest to any depth, as folds around epochs do. A resume enters each at the iteration that it was in.

        Example:
            for epoch in run.epochs(10):
                ...
        """
        numbers = _range("epochs", count)
        if numbers.start < 0 or numbers.step < 0:
            raise InputError(f"run.epochs needs a range that counts up from 0 or more, but got {count!r}.")
        return self._loops.epochs(numbers)

    def steps(self, count: int | range) -> LoopIterator[int]:
        """`range(count)`, or the given range, from where this loop had got to. For scripts with no loader.

        The run saves and stops between two iterations. A stop leaves the loop by `SystemExit`.

        Example:
            for step in run.steps(100_000):
                train_step(*sample_batch())
        """
        self._require_elastic(False)
        return self._loops.one_pass("steps", Counting(_range("steps", count)))

    def batches(self, loader: Iterable[Any], *, elastic: bool = False) -> LoopIterator[Any]:
        """One pass over the training data, from where this pass had got to.

        The run saves and stops between two batches. A stop leaves the loop by `SystemExit`.

        Args:
            loader: A DataLoader, or any other iterable.
            elastic: For a job with logical ranks. Each item then holds the batches of this process's logical
                ranks, to be gone through one after another.

        Example:
            for x, y in run.batches(loader):
                train_step(x, y)
        """
        self._require_elastic(elastic)
        return self._loops.one_pass("batches", self._state.data.source_for(loader))

    def stream(self, loader: Iterable[T]) -> Iterator[T]:
        """An endless iterator over the loader's passes, whose position is saved and restored.

        Call `next` on it anywhere in an iteration, as often as you like. Make it before the loop. A script may
        have several, beside `batches`.

        Args:
            loader: A DataLoader, or anything else that can be iterated again and again.

        Example:
            batches = run.stream(loader)
            for step in run.steps(100_000):
                x, y = next(batches)
        """
        if self._state.logical:
            raise InputError("run.stream has one position per process, so it cannot serve logical ranks.")
        return self._state.data.add_stream(loader)

    def _require_elastic(self, elastic: bool) -> None:
        if elastic and not self._state.logical:
            raise InputError("elastic=True needs a logical world size. Set logical_ranks in the job file.")
        if self._state.logical and not elastic:
            raise InputError(
                "the job has logical_ranks, so its loop must be run.batches(loader, elastic=True)."
            )

    def log(self, /, **values: object) -> None:
        """Record rank 0's values for the step that this iteration completes. Never waits for the device.

        Args:
            values: Numbers, tensors of one element, or text.

        Example:
            run.log(loss=loss, lr=scheduler.get_last_lr()[0])
        """
        checked = {name: metrics.scalar(name, value) for name, value in values.items()}
        reporter = self._state.reporter
        if self._state.logical and self._state.logical.current:
            return  # With logical ranks, only logical rank 0's values are logged.
        in_iteration = self._loop.phase is Phase.ITERATION
        if in_iteration:
            for observer in self._loop.observers:
                observer.logged(values)
        # Until the restore is complete, the code that runs has run before, and its values are recorded.
        if not reporter.live:
            return
        if reporter.first:
            reporter.metrics.add(self.step + 1 if in_iteration else self.step, checked)
        self._best.logged(values)

    def save(self, *, wait: bool = False) -> None:
        """Ask for a checkpoint at the end of this iteration. Any one rank may.

        After the loop it saves at once, and all ranks must call it. It saves nothing once a stop or an exception
        has left the loop, since the state may then hold half a step.

        Args:
            wait: Begin the next iteration only after the commit.

        Example:
            if run.step == warm_up_steps:
                run.save()
        """
        self._loops.close_left()
        self._loop.save(wait=wait, handling_error=sys.exc_info()[1] is not None)

    @contextlib.contextmanager
    def local_gradients(self) -> Iterator[dict[str, torch.Tensor]]:
        """Collect copies of this rank's gradients, before DDP reduces them.

        Yields:
            A dict that the backward pass fills, by tracked name and parameter name.

        Example:
            with run.local_gradients() as gradients:
                loss.backward()
            gradients["model.head.weight"]
        """
        copies: dict[str, torch.Tensor] = {}
        parameters = self._state.tracked.parameters()
        with gradients.recording(parameters, lambda name, grad: copies.update({name: grad.detach().clone()})):
            yield copies


def _range(what: str, count: Any) -> range:
    if isinstance(count, range):
        return count
    if not hasattr(count, "__index__") or count < 0:
        raise InputError(f"run.{what} needs a range or a whole number, 0 or more, but got {count!r}.")
    return range(count)
