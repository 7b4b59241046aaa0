"""Build a rank's parts, and connect them: the state's components, the checkpointer, the observers and the loop."""

from __future__ import annotations

import atexit
import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from resumer.cpython import self_test
from resumer.exactness.inputs import Inputs
from resumer.patches import (
    ddp,
    loader_workers,
    opened_files,
    optimizer_steps,
    worker_seeds,
)
from resumer.patches.stop_signals import StopFlag
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Settings
from resumer.training import shutdown
from resumer.training.bare import BareAttempt
from resumer.training.base.observer import Observers
from resumer.training.checks import kernels, tracer
from resumer.training.checks.auditor import Auditor
from resumer.training.checks.platform import PlatformCheck
from resumer.training.checks.prover import Prover
from resumer.training.compiled import CompiledCode
from resumer.training.components.logged_values import LoggedValues
from resumer.training.components.training_state import TrainingState
from resumer.training.data.logical_ranks import LogicalRanks
from resumer.training.divergence.watch import Watch
from resumer.training.loop.iterators import OpenLoops
from resumer.training.loop.loop import Loop
from resumer.training.mlflow_run import MlflowRun
from resumer.training.reduction.ordered import Ordered
from resumer.training.restore import starting_point
from resumer.training.restore.restorer import Restorer
from resumer.training.restore.select import Selection
from resumer.training.run import Run
from resumer.training.save.best import Best
from resumer.training.save.checkpointer import Checkpointer
from resumer.training.save.memory_tier import MemoryTier
from resumer.training.save.saver import Saver
from resumer.training.save.schedule import Saves
from resumer.training.state.changes import Changes
from resumer.training.state.gradients import Gradients
from resumer.training.state.hyperparameters import Hyperparameters
from resumer.training.state.pipelines import TrialPasses
from resumer.training.state.registry import Registry
from resumer.training.state.rnn_dropout import RnnDropout


@dataclass(frozen=True)
class Started:
    """What is settled once the ranks have met and chosen a checkpoint."""

    run: RunDir
    settings: Settings
    started_with: Mapping[str, Any]
    choice: Selection
    saver: Saver
    memory: MemoryTier | None
    determinism: kernels.Determinism
    own_records: BareAttempt | None
    """On rank 0 of a run with no supervisor."""
    had_group: bool
    """Whether the script made the process group, and so may have made DDP wrappers."""


def assemble(started: Started, patches: contextlib.ExitStack) -> Run:
    """Collective. The run takes `patches` over."""
    self_test.require_readable()
    saver = started.saver
    reporter = saver.reporter
    settings = started.settings
    manifest = started.choice.manifest
    reporter.ignore(settings.ignore)
    observers = Observers()
    is_ordered = started.started_with["reduction"] == "ordered" and not settings.logical_ranks
    ordered = Ordered(saver.group, reporter, wanted=is_ordered)
    state = _training_state(started, ordered, observers, patches)
    saved = starting_point.prepare_restore(started.choice, state, saver, settings)

    watch = Watch(state, started.run, settings, reporter.progress.step)
    best = Best(settings.keep_best, started.run, reporter, state.gradients)
    stop = StopFlag(reporter.page, reporter.warn)
    saves = Saves(saver, state, settings, reporter.progress.step, started.memory)
    checkpointer = Checkpointer(saves, stop, watch, best, observers, functools.partial(_poll, started))
    hyperparameters = Hyperparameters(state.changes, reporter)
    state.of_the_run += [LoggedValues(reporter.metrics, watch.spikes), hyperparameters]
    compiled = CompiledCode(started.run, saver.group.rank, reporter)
    compiled.load(patches)

    patches.callback(optimizer_steps.install(saver.wait_for_copy, before=True))
    patches.callback(optimizer_steps.install(watch.after_step))
    observers.add(
        hyperparameters,
        compiled,
        MlflowRun(reporter),
        Auditor(state, Inputs(started.run, settings.env), manifest),
        started.determinism,
        TrialPasses(state.tracked),
        PlatformCheck(state, ordered, manifest),
        RnnDropout(state.tracked, reporter, reseed=state.random.reseed),
        *tracer.if_wanted(checkpointer, started.determinism, patches),
        Prover(state, started.run, checkpointer.last_step, manifest, is_replay=watch.is_replay),
        watch,
    )
    loop = Loop(Restorer(state, saver, saved), checkpointer, reporter, observers)
    patches.callback(optimizer_steps.install(loop.optimizer_stepped))
    patches.callback(stop.install())
    patches.callback(opened_files.install())
    loops = OpenLoops(loop)
    atexit.register(shutdown.at_exit, loops, checkpointer, started.own_records)
    run_id = saver.template.run_id
    return Run(
        run_id, started.run.path, state, loops, best, resumed=saved is not None, patches=patches.pop_all()
    )


def _poll(started: Started) -> None:
    if started.own_records:
        started.saver.reporter.writer.offer(started.own_records.poll)


def _training_state(
    started: Started, ordered: Ordered, observers: Observers, patches: contextlib.ExitStack
) -> TrainingState:
    group = started.saver.group
    reporter = started.saver.reporter
    count = started.settings.logical_ranks
    exact_reduction = started.started_with["exact_reduction"]
    wrappers = ddp.Wrappers()
    tracked = Registry(group.device)
    gradients = Gradients(tracked, wrappers)
    patches.callback(loader_workers.install())
    patches.callback(loader_workers.fork_by_default())
    fix = exact_reduction and not count and not ordered.wanted
    patches.callback(ddp.install(wrappers, fix=fix, search=started.had_group, then=ordered.attach))
    patches.callback(optimizer_steps.install(gradients.after_step))
    if not (exact_reduction or ordered.wanted) and group.size > 2 and group.rank == 0:
        reporter.warn("exact_reduction is off, so a resumed run will drift from an uninterrupted one.")
    logical = LogicalRanks(count, group, tracked, wrappers, reporter, observers) if count else None
    changes = Changes(tracked, wrappers, str(started.run.path), reporter.ignored, is_logical=bool(count))
    state = TrainingState(group, reporter, changes, gradients, logical, started.started_with)
    patches.callback(worker_seeds.install(state.data.worker_draws))
    return state
