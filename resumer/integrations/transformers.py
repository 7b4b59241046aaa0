"""`resumer.transformers.attach(trainer)`. One iteration is one optimizer step, with all its accumulated batches.

The private names of the Trainer that resumer needs are in this file.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import transformers.trainer
from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from resumer.errors import InputError
from resumer.integrations.driver import Driver, StateOf, Wrapped
from resumer.patches import base
from resumer.rundir.layout import RunDir
from resumer.training import start as runs
from resumer.training.data.base import END, Context, Source
from resumer.training.data.native import Native
from resumer.training.run import Run

_PROGRESS = (
    *("epoch", "global_step", "total_flos", "num_input_tokens_seen", "log_history"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
_RUNNING_SUMS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "current_flos")
_TIMINGS = ("_runtime", "_per_second", "_preparation_time")


def attach(trainer: Any, **start_options: Any) -> Run:
    """Make a Trainer save, stop and resume exactly. Call it on every rank, before `trainer.train()`.

    Args:
        trainer: A `transformers.Trainer`.
        start_options: Passed on to `resumer.start`, unless the script has called that by itself.

    Returns:
        The run. One of its steps is one optimizer step.

    Example:
        resumer.transformers.attach(trainer)
        trainer.train()
    """
    if not all(hasattr(trainer, name) for name in ("_run_epoch", "_init_training_state")):
        raise InputError("attach needs a Trainer of transformers 5.20 or a later 5.x. Upgrade transformers.")
    if trainer.args.auto_find_batch_size:
        raise InputError("resumer cannot follow a Trainer that uses auto_find_batch_size. Turn that off.")
    seed = trainer.args.seed if start_options.get("reseed", True) else None
    run = runs.current() or runs.start(**{"seed": seed, "join_group": False, **start_options})
    if trainer.args.world_size != run.world_size:
        raise InputError(
            f"the job has {run.world_size} ranks, but the Trainer uses {trainer.args.world_size}.\n"
            'On CPUs, give TrainingArguments use_cpu=True and ddp_backend="gloo".'
        )
    trainer.add_callback(_Follower(trainer, run))
    return run


def checking_resume(train: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a Trainer's `train`. Scripts look for its own checkpoints, and find those of an earlier attempt."""

    def checked(resume_from_checkpoint: Any = None, *more: Any, **options: Any) -> Any:
        run = runs.current()
        if resume_from_checkpoint and run:
            folder = RunDir(run.dir)
            earlier = (folder.attempt(number).progress() for number in folder.attempt_numbers())
            if not run.resumed and not any(progress and progress.loop_entered for progress in earlier):
                raise InputError(
                    f"the script asks the Trainer to resume from {resume_from_checkpoint}, which is not of this run.\n"
                    "Remove resume_from_checkpoint, or empty output_dir. "
                    "`resumer import` starts a run from its weights."
                )
            run._loop.reporter.warn("resume_from_checkpoint is ignored: resumer resumes the run by itself.")
        return train(None, *more, **options)

    return checked


class _Grouped(Wrapped):
    """Gives the batches of one optimizer step together, as a list."""

    def __init__(self, inner: Source, size: int) -> None:
        super().__init__(inner)
        self.size = size
        self.length = None if inner.length is None else -(-inner.length // size)
        batch_size = inner.signature.get("batch_size")
        self.signature = {**inner.signature, "batch_size": batch_size and batch_size * size}

    def begin(self, context: Context, index: int, saved: Mapping[str, Any] | None) -> None:
        inner = saved and {**saved, "signature": saved["inner_signature"]}
        super().begin(context, index * (saved["size"] if saved else self.size), inner)

    def position(self) -> dict[str, Any]:
        return {**self.inner.position(), "inner_signature": self.inner.signature, "size": self.size}

    def fetch(self) -> Any:
        fetched = (self.inner.fetch() for _ in range(self.size))
        return list(itertools.takewhile(lambda batch: batch is not END, fetched)) or END


class _Follower(TrainerCallback):  # type: ignore[misc]
    """Drives resumer's loop from the Trainer's, and saves the Trainer's counters."""

    def __init__(self, trainer: Any, run: Run) -> None:
        self.trainer = trainer
        self.run = run
        self.driver = Driver(run, "Trainer")
        self._theirs = {name: getattr(trainer, name) for name in ("_init_training_state", "_run_epoch")}
        trainer._init_training_state = self._where_to_start
        trainer._run_epoch = self._run_epoch
        trainer.train = checking_resume(trainer.train)
        trainer.get_batch_samples = self._batches
        # The Trainer is told that it resumes, so that it counts from the right place. The rest is done here.
        trainer.get_resumed_dataloader = lambda loader, *_: loader
        trainer._load_rng_state = lambda *_: None

    def _where_to_start(
        self, max_steps: int, per_epoch: int, epochs: int, checkpoint: Any, trial: Any
    ) -> tuple[int, int]:
        """Return the epoch in which the Trainer begins, and how many of its batches are done."""
        self._theirs["_init_training_state"](max_steps, per_epoch, epochs, None, trial)
        saved, in_this_loop = self.driver.resumes_at()
        if saved is None:
            return 0, 0
        if saved.iteration is not None and in_this_loop:
            return saved.epoch or 0, saved.iteration * self.trainer.args.gradient_accumulation_steps
        over = saved.finished or not in_this_loop or self.run.step >= max_steps
        return epochs if over else min(saved.epoch or 0, self.run.step // per_epoch), 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = self.trainer
        ours = StateOf(self._get, self._put)
        self.run.track(
            model=trainer.model, optimizer=trainer.optimizer, scheduler=trainer.lr_scheduler, _trainer=ours
        )
        callbacks = {type(callback).__name__: callback for callback in trainer.callback_handler.callbacks}
        self.driver.include({"trainer": trainer, **callbacks})
        self.driver.begin(state.max_steps)

    def _run_epoch(self, *, epoch: int, train_dataloader: Any, **arguments: Any) -> None:
        """Run one of the Trainer's epochs. It gets no loader, and takes its batches from `_batches`."""
        args = self.trainer.args
        self.driver.begin_epoch(
            epoch, _Grouped(self._source(train_dataloader), args.gradient_accumulation_steps)
        )
        args.ignore_data_skip = False
        # Releases with no `get_resumed_dataloader` call this function instead.
        with contextlib.ExitStack() as patches:
            if hasattr(transformers.trainer, "skip_first_batches"):
                patches.callback(
                    base.replace(transformers.trainer, "skip_first_batches", lambda loader, *_: loader)
                )
            self._theirs["_run_epoch"](
                **arguments | {"epoch": epoch, "train_dataloader": (), "resume_from_checkpoint": ""}
            )
        self.driver.end_epoch()

    def _source(self, loader: Any) -> Source:
        """Return the source for one epoch. Under `reseed=False` it begins the pass as the Trainer would."""
        if self.driver.reseed:
            return self.driver.source_for(loader)

        # The Trainer also tells the batch sampler inside Accelerate's, which the loader does not reach.
        told = [loader]
        inner = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)
        if self.run._state.started_with["inner_sampler_epoch"]:
            told.append(inner)
        elif hasattr(inner, "set_epoch"):
            self.driver.loop.reporter.warn(
                "this run began with a release that did not tell the Trainer's batch sampler the epoch, so each "
                "epoch may have the same batches. It keeps to that. Pass --fresh to start a run that does not."
            )

        def iterate(epoch: int) -> Iterator[Any]:
            for part in told:
                if hasattr(part, "set_epoch"):
                    part.set_epoch(epoch)
            batches: Iterator[Any] = iter(loader)
            return batches

        return Native(loader, iterate)

    def _batches(self, _iterator: Any, _count: int, device: Any) -> tuple[list[Any], Any]:
        fetched = self.driver.fetch()
        batches = [] if fetched is END else fetched
        return batches, self.trainer._get_num_items_in_batch(batches, device)

    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, Any], **_: Any) -> None:
        if "train_runtime" not in logs:
            self.driver.log({name: value for name, value in logs.items() if not name.endswith(_TIMINGS)})

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.driver.finish(for_good=state.global_step < state.max_steps)

    def _callbacks(self) -> dict[str, Any]:
        callbacks = self.trainer.callback_handler.callbacks
        return {
            type(callback).__name__: callback
            for callback in callbacks
            if isinstance(callback, ExportableState)
        }

    def _get(self) -> dict[str, Any]:
        trainer = self.trainer
        scaler = self.trainer.accelerator.scaler
        return {
            "state": {name: getattr(trainer.state, name) for name in _PROGRESS},
            "sums": {name: getattr(trainer, name) for name in _RUNNING_SUMS},
            "callbacks": {
                name: callback.state()["attributes"] for name, callback in self._callbacks().items()
            },
            "scaler": scaler.state_dict() if scaler else None,
        }

    def _put(self, saved: Mapping[str, Any]) -> None:
        trainer = self.trainer
        vars(trainer.state).update(saved["state"])
        vars(trainer).update(saved["sums"])
        for name, callback in self._callbacks().items():
            vars(callback).update(saved["callbacks"].get(name, {}))
        if saved["scaler"] and trainer.accelerator.scaler:
            trainer.accelerator.scaler.load_state_dict(saved["scaler"])
