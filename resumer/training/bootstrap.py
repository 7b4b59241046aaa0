"""Build a rank's run for `resumer.start`, in one sequence, and close it when the process exits."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from pathlib import Path

import torch.distributed as dist

from resumer.cpython import self_test
from resumer.errors import ResumerError
from resumer.exactness import fingerprints, trace
from resumer.exactness.inputs import Inputs
from resumer.ipc.status_page import Outcome, Slot
from resumer.log import log
from resumer.patches import ddp, loader_workers, optimizer_steps
from resumer.patches.stop_signals import StopFlag
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Settings
from resumer.training import bare
from resumer.training.attempt import AttemptStart
from resumer.training.base.observer import Observer, Observers
from resumer.training.carryover import CompiledCode, MlflowRun
from resumer.training.checks import kernels
from resumer.training.checks.auditor import Auditor
from resumer.training.checks.platform import PlatformCheck
from resumer.training.checks.prover import Prover
from resumer.training.checks.step_log import StepLog
from resumer.training.checks.tracing import Replayer, Tracer
from resumer.training.components.script_files import ScriptFiles
from resumer.training.components.temporary_files import TemporaryFiles
from resumer.training.components.training_state import LoggedValues, TrainingState
from resumer.training.data import seeking, taken
from resumer.training.data.in_use import DataInUse
from resumer.training.data.logical_ranks import LogicalRanks
from resumer.training.divergence.watch import DivergenceWatch
from resumer.training.logged import LoggedVariables
from resumer.training.loop.iterators import OpenLoops
from resumer.training.loop.loop import Loop
from resumer.training.loop.outermost import Phase
from resumer.training.reduction import OrderedReduction
from resumer.training.restore import select
from resumer.training.restore.restorer import Restorer
from resumer.training.run import Run
from resumer.training.save.best import Best
from resumer.training.save.checkpointer import Checkpointer
from resumer.training.save.saver import Saver
from resumer.training.save.schedule import SaveSchedule
from resumer.training.save.tiers import DiskTier, MemoryTier
from resumer.training.state.changes import Changes
from resumer.training.state.gradients import Gradients
from resumer.training.state.hyperparameters import Hyperparameters
from resumer.training.state.parallelism import TrialPasses
from resumer.training.state.process_random import RnnDropout
from resumer.training.state.registry import Registry


def build(
    patches: contextlib.ExitStack,
    settings: Settings,
    *,
    run_dir: Path | None,
    seed: int | None,
    deterministic: bool | None,
    exact_reduction: bool,
    reseed: bool,
    join_group: bool,
) -> Run:
    """Build this rank's run from the arguments of `resumer.start`. Collective.

    Under `resumer submit`, the job's values replace `run_dir` and `settings`. Each change to the process goes on
    `patches`, so that the caller undoes it if this fails. Otherwise the run takes them over.
    """
    had_group = dist.is_initialized()
    attempt = AttemptStart(
        patches,
        settings,
        run_dir,
        seed,
        exact_reduction=exact_reduction,
        reseed=reseed,
        join_group=join_group,
    )
    settings = attempt.settings  # It may be the job's.
    run = attempt.run
    group = attempt.group
    reporter = attempt.reporter
    manifest = attempt.choice.manifest
    determinism = attempt.settle_kernels(deterministic)
    memory = MemoryTier(group, settings, reporter, attempt.choice.in_memory) if settings.memory else None
    attempt.announce_and_seed()

    # Build the state, and open the checkpoint that will fill it.
    self_test.require_readable()
    reporter.ignore(settings.ignore)
    observers = Observers()
    is_ordered = attempt.started_with["reduction"] == "ordered" and not settings.logical_ranks
    ordered = OrderedReduction(group, reporter, wanted=is_ordered)
    state = _training_state(attempt, ordered, observers, had_group=had_group)
    saved = select.open_checkpoint(attempt.choice, run, group, reporter, settings.allow_changes)
    state.components.append(TemporaryFiles(reporter, saved))

    # Build what saves it.
    watch = DivergenceWatch(state, run, settings, reporter.progress.step)
    best = Best(settings.keep_best, run, reporter, state.gradients)
    disk = DiskTier(attempt.workspace, settings, reporter, attempt.choice.previous_on_disk())
    saver = Saver(group, disk, reporter, attempt.manifest_template(), watch, best)
    stop = StopFlag(reporter.page, reporter.warn)
    saves = SaveSchedule(saver, state, settings, reporter.progress.step, memory)
    own_records = attempt.own_records
    checkpointer = Checkpointer(
        saves, stop, watch, best, observers, own_records.poll if own_records else None
    )
    hyperparameters = Hyperparameters(state.changes, reporter)
    script_files = ScriptFiles(run, group, reporter, settings, manifest)
    state.run_components += [LoggedValues(reporter.metrics, watch.spikes), hyperparameters, script_files]

    # Build the observers and the loop, and take over the optimizers' steps and the stop signals.
    compiled = CompiledCode(run, group.rank, reporter)
    compiled.load()
    patches.callback(optimizer_steps.install(saver.wait_for_copy, before=True))
    observers.add(
        script_files,
        hyperparameters,
        compiled,
        MlflowRun(reporter),
        Auditor(state, Inputs(run, settings.env), manifest),
        determinism,
        TrialPasses(state.tracked),
        PlatformCheck(state, ordered, manifest),
        RnnDropout(state.tracked, reporter, reseed=state.random.reseed),
        *_step_observers(attempt, checkpointer, determinism, is_replay=watch.is_replay),
        Prover(state, run, checkpointer.last_step, manifest, is_replay=watch.is_replay),
        watch,
    )
    loop = Loop(Restorer(state, saver, saved), checkpointer, reporter, observers)
    patches.callback(optimizer_steps.install(loop.optimizer_stepped))
    patches.callback(stop.install())
    loops = OpenLoops(loop)
    atexit.register(_close_at_exit, loops, own_records)
    built = Run(
        attempt.identity.id,
        run.path,
        state,
        loops,
        best,
        resumed=saved is not None,
        patches=patches.pop_all(),
    )
    if settings.log:
        observers.add(LoggedVariables(settings.log, built.log))
    return built


def _training_state(
    attempt: AttemptStart, ordered: OrderedReduction, observers: Observers, *, had_group: bool
) -> TrainingState:
    """Build the state's components, and patch the loaders, DDP and the optimizers to report to them.

    `had_group` says that the script made the process group, and so may have made DDP wrappers already.
    """
    run = attempt.run
    group = attempt.group
    reporter = attempt.reporter
    patches = attempt.patches
    count = attempt.settings.logical_ranks
    exact_reduction = attempt.started_with["exact_reduction"]
    wrappers = ddp.Wrappers()
    tracked = Registry(group.device)
    gradients = Gradients(tracked, wrappers)
    patches.callback(loader_workers.install())
    patches.callback(loader_workers.fork_by_default())
    fix = exact_reduction and not count and not ordered.wanted
    patches.callback(ddp.install(wrappers, fix=fix, search=had_group, then=ordered.attach))
    patches.callback(optimizer_steps.install(gradients.after_step))
    if not (exact_reduction or ordered.wanted) and group.size > 2 and group.rank == 0:
        reporter.warn("exact_reduction is off, so a resumed run will drift from an uninterrupted one.")
    logical = LogicalRanks(count, group, tracked, wrappers, reporter, observers) if count else None
    in_use = DataInUse()
    changes = Changes(
        tracked, wrappers, run, reporter.ignored, in_use.loader_parts, taken.publish, is_logical=bool(count)
    )
    patches.callback(optimizer_steps.install(changes.stepped.add))
    state = TrainingState(
        group,
        reporter,
        changes,
        in_use,
        gradients,
        logical,
        attempt.started_with,
        attempt.settings.time_limit,
    )
    if not state.random.reseed:
        patches.callback(seeking.install())
    patches.callback(loader_workers.take_back_extra_seeds(state.data.worker_draws))
    return state


def _step_observers(
    attempt: AttemptStart, checkpointer: Checkpointer, determinism: kernels.Determinism, *, is_replay: bool
) -> list[Observer]:
    """Build the log of fingerprints, which checks the steps that are made again, and a trial run's observer."""
    reporter = attempt.reporter
    rank = attempt.group.rank
    manifest = attempt.choice.manifest
    first_step = manifest.step if manifest else 0
    plan = trace.plan_of_this_rank()
    if plan and plan.replay:
        replayer = Replayer(checkpointer.state, plan.replay)
        attempt.patches.callback(optimizer_steps.install(replayer.optimizer_begins, before=True))
        expected = fingerprints.of_run(RunDir(Path(plan.replay.run_dir)), rank, first_step)
        return [StepLog(reporter, rank, expected, replayer.compared), replayer]

    def compared(step: int, has_matched: bool) -> None:
        if not has_matched:
            reporter.proved(step, matched=False)
        else:
            reporter.tell(f"steps {first_step + 1} to {step} were made again, with the same fingerprints")

    expected = {}
    if manifest and manifest.processes == attempt.group.size and not is_replay:
        expected = fingerprints.of_attempt(attempt.run.attempt(manifest.attempt), rank, first_step)
    step_log = StepLog(reporter, rank, expected, compared)
    return [Tracer(checkpointer, determinism, plan), step_log] if plan else [step_log]


def _close_at_exit(loops: OpenLoops, own_records: bare.BareAttempt | None) -> None:
    """Make a final save that is still owed, and write the last records."""
    loop = loops.loop
    checkpointer = loop.checkpointer
    reporter = loop.reporter
    workspace = checkpointer.saves.saver.workspace
    if os.getpid() != loops.pid or not workspace.run.path.exists():
        return
    ended_well = not hasattr(sys, "last_value") and reporter.page[Slot.OUTCOME] <= Outcome.FINISHED
    loops.close_all()
    for observer in loop.observers:
        observer.exiting()
    try:
        if ended_well:
            loop.finish_if_left()
    except (ResumerError, RuntimeError) as error:
        text = f"the final state could not be saved: {error}"
        log.error(text)
        reporter.page.fail(Outcome.RAISED, text)
    if loop.phase in (Phase.LEFT, Phase.DROPPED):
        checkpointer.abandon()
    if ended_well and checkpointer.unsaved and loop.phase is not Phase.OUTSIDE and not loop.is_stopped:
        reporter.tell(
            f"step {loop.position.step} is not saved, since the loop neither ended nor was left by `break`."
        )
    reporter.flush(wait=True)
    if reporter.first:
        workspace.leave()
    if own_records:
        own_records.close(stopped=loop.is_stopped, by_submitit=checkpointer.stop.submitit_handler)
