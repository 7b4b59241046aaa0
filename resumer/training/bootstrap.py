"""Build a rank's run for `resumer.start`, in one sequence, and close it when the process exits."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist

from resumer.checkpoint import check
from resumer.checkpoint.format.manifest import FORMAT, Manifest
from resumer.checkpoint.stores.directory import DirectoryStore
from resumer.cpython import self_test
from resumer.errors import Damaged, InputError, Refused, ResumerError
from resumer.exactness import fingerprints, trace
from resumer.exactness.inputs import Inputs
from resumer.files import configs, view
from resumer.ipc.status_page import ENV_ARGUMENTS, ENV_ATTEMPT, Outcome, RankStatus, Slot
from resumer.job import placeholders, secrets
from resumer.log import log
from resumer.patches import (
    ddp,
    exit_status,
    kernel_variables,
    loader_workers,
    optimizer_steps,
    plain_errors,
    worker_seeds,
)
from resumer.patches.stop_signals import StopFlag
from resumer.rundir.layout import AttemptDir, RunDir
from resumer.rundir.legacy import OlderWays
from resumer.rundir.records import Launch, Settings
from resumer.training import bare, launchers
from resumer.training.base.observer import Observer, Observers
from resumer.training.carryover import CompiledCode, MlflowRun
from resumer.training.checks import kernels, tracer
from resumer.training.checks.auditor import Auditor
from resumer.training.checks.platform import PlatformCheck
from resumer.training.checks.prover import Prover
from resumer.training.checks.replay import Replayer
from resumer.training.checks.step_log import StepLog
from resumer.training.components.script_files import ScriptFiles
from resumer.training.components.temporary_files import TemporaryFiles
from resumer.training.components.training_state import LoggedValues, TrainingState
from resumer.training.coordination.group import Group
from resumer.training.data import seeking, taken
from resumer.training.data.in_use import DataInUse
from resumer.training.data.logical_ranks import LogicalRanks
from resumer.training.divergence.watch import DivergenceWatch
from resumer.training.logged import LoggedVariables
from resumer.training.loop.iterators import OpenLoops
from resumer.training.loop.loop import Loop
from resumer.training.loop.outermost import Phase
from resumer.training.records.reporter import Reporter
from resumer.training.reduction.ordered import OrderedReduction
from resumer.training.restore import select
from resumer.training.restore.restorer import Restorer
from resumer.training.run import Run
from resumer.training.save.best import Best
from resumer.training.save.checkpointer import Checkpointer
from resumer.training.save.saver import Saver
from resumer.training.save.schedule import SaveSchedule
from resumer.training.save.tiers import DiskTier, MemoryTier
from resumer.training.state import randomness
from resumer.training.state.changes import Changes
from resumer.training.state.gradients import Gradients
from resumer.training.state.hyperparameters import Hyperparameters
from resumer.training.state.pipelines import TrialPasses
from resumer.training.state.registry import Registry
from resumer.training.state.rnn_dropout import RnnDropout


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
    attempt, launch = _supervised_attempt()
    is_bare = attempt is None
    if launch:
        settings = _job_settings(launch, settings)
    else:
        plain_errors.install()  # It stays, to print the error with which this function may fail.

    # Meet the other ranks, and find the run directory.
    page = RankStatus.of_this_rank()
    had_group = dist.is_initialized()
    will_join = join_group or bool(settings.logical_ranks)
    group = Group(settings.gpus, not is_bare, launchers.meet(), will_join=will_join)
    if attempt:
        run_dir = attempt.run.path
    run = RunDir(run_dir or group.on_first(bare.default_run_dir))
    _check_logical_ranks(settings, group, reseed=reseed)
    if is_bare:
        settings = group.on_first(lambda: bare.prepare(run, settings))
    identity = group.on_first(run.identity)
    older = OlderWays.of(identity)
    if is_bare:
        bare.require_shared(run, identity, group)

    # Choose the checkpoint, and take the right to commit from any earlier attempt.
    run_seed = None
    if reseed:
        run_seed = identity.seed if seed is None else seed
    arguments = _arguments(launch, run)
    now = group.broadcast(select.started_with(group, settings, run_seed, exact_reduction, arguments))
    choice = _choose(run, group, settings, now, page, launch)
    own_records = None
    if attempt is None:
        attempt, own_records = bare.begin_attempt(run, group, page)
        patches.callback(exit_status.install(attempt.exit_statuses))
    workspace = DirectoryStore(run, attempt.number)
    unfinished = group.on_first(workspace.fence)
    if group.on_first(lambda: check.candidates(run.checkpoints)) != choice.seen:
        choice = _choose(run, group, settings, now, page, launch)  # An earlier attempt was still at work.
    manifest = choice.manifest
    ranks = settings.logical_ranks or group.size
    reporter = Reporter(run, attempt, group, page, choice.first_progress(ranks))

    # Settle the kernels, and make torch's process group.
    asked = kernels.asked_for(deterministic)
    can_be_strict = not settings.warn_only and not (is_bare and older.has_strict_kernels)
    now |= kernels.choose(asked, manifest.started_with if manifest else {}, can_be_strict=can_be_strict)
    if now["deterministic"] and not older.lacks_kernel_variables:
        kernel_variables.add()
        patches.callback(kernel_variables.withdraw)
    else:
        kernel_variables.withdraw()
    if will_join or older.always_joins_group:
        group.join()
    determinism = kernels.Determinism(
        now, reporter, patches, by_default=asked is None, begins_strict=older.has_strict_kernels
    )

    # Say where the attempt starts from, and seed it.
    memory = MemoryTier(group, settings, reporter, choice.in_memory) if settings.memory else None
    select.announce(choice, unfinished, workspace, reporter, now, group)
    if manifest:
        now = select.carried_on(manifest, now)
    if run_seed is not None:
        randomness.seed_process(run_seed)
    elif seed is not None:
        reporter.warn(
            "with reseed=False resumer seeds nothing, so the seed that resumer.start got is not used."
        )
    _note_files_in_arguments()
    if view.current is None:
        patches.callback(view.View(run, attempt.number, group.rank, ()).install())

    # Build the state, and open the checkpoint that will fill it.
    self_test.require_readable()
    reporter.ignore(settings.ignore)
    observers = Observers()
    ordered = OrderedReduction(
        group, reporter, wanted=now["reduction"] == "ordered" and not settings.logical_ranks
    )
    state = _training_state(run, group, reporter, settings, now, ordered, observers, patches, had_group)
    saved = select.open_checkpoint(choice, run, group, reporter, settings.allow_changes)
    state.components.append(TemporaryFiles(reporter, saved))

    # Build what saves it.
    watch = DivergenceWatch(state, run, settings, reporter.progress.step)
    best = Best(settings.keep_best, run, reporter, state.gradients)
    template = Manifest(
        FORMAT,
        identity.id,
        step=0,
        world_size=ranks,
        created=0.0,
        files=[],
        attempt=attempt.number,
        nodes=group.nodes,
        processes=group.size,
        started_with=now,
        keep=settings.keep,
        keep_every=settings.keep_every,
        keep_best=settings.keep_best,
    )
    disk = DiskTier(workspace, settings, reporter, choice.previous_on_disk())
    saver = Saver(group, disk, reporter, template, watch, best)
    stop = StopFlag(page, reporter.warn)
    saves = SaveSchedule(saver, state, settings, reporter.progress.step, memory)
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
    patches.callback(optimizer_steps.install(watch.after_step))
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
        *tracer.if_wanted(checkpointer, determinism, patches),
        *_step_observers(state, run, manifest, watch, patches),
        Prover(state, run, checkpointer.last_step, manifest, is_replay=watch.is_replay),
        watch,
    )
    loop = Loop(Restorer(state, saver, saved), checkpointer, reporter, observers)
    patches.callback(optimizer_steps.install(loop.optimizer_stepped))
    patches.callback(stop.install())
    loops = OpenLoops(loop)
    atexit.register(_close_at_exit, loops, own_records)
    built = Run(
        identity.id, run.path, state, loops, best, resumed=saved is not None, patches=patches.pop_all()
    )
    if settings.log:
        observers.add(LoggedVariables(settings.log, built.log))
    return built


def _supervised_attempt() -> tuple[AttemptDir | None, Launch | None]:
    """Return the attempt that a supervisor has begun and how it launched the ranks, or two Nones."""
    folder = os.environ.get(ENV_ATTEMPT)
    if not folder:
        return None, None
    attempt = AttemptDir.at(folder)
    launch = attempt.launch()
    assert launch is not None, "the supervisor has read it on this node"
    return attempt, launch


def _job_settings(launch: Launch, of_script: Settings) -> Settings:
    """Return the job's settings, with the allowed changes and the ordered reduction that the script may add."""
    allowed = [*launch.settings.allow_changes, *of_script.allow_changes]
    is_ordered = "ordered" in (launch.settings.reduction, of_script.reduction)
    return replace(launch.settings, allow_changes=allowed, reduction="ordered" if is_ordered else "backend")


def _check_logical_ranks(settings: Settings, group: Group, *, reseed: bool) -> None:
    if settings.logical_ranks and settings.logical_ranks < group.size:
        raise InputError(
            f"logical_ranks is {settings.logical_ranks}, but there are {group.size} processes. Use fewer."
        )
    if settings.logical_ranks and not reseed:
        raise InputError("logical ranks each need a random stream of their own. Remove reseed=False.")


def _arguments(launch: Launch | None, run: RunDir) -> list[str]:
    """Return the script's arguments, with the job's placeholders put back.

    Those stand for another text in a fork or a moved run.
    """
    if launch and launch.attaches:
        return list(json.loads(os.environ[ENV_ARGUMENTS]))
    given = secrets.hide_arguments(sys.argv[1:], os.environ)
    if launch and launch.name is not None:
        written = launch.target[2:]
        filled = [placeholders.fill_argument(word, run.path, launch.name, os.environ) for word in written]
        if given == secrets.hide_arguments(filled, os.environ):
            return secrets.hide_arguments(written, os.environ)
    return given


def _choose(
    run: RunDir,
    group: Group,
    settings: Settings,
    now: dict[str, Any],
    page: RankStatus,
    launch: Launch | None,
) -> select.Selection:
    check_first = launch is None or launch.check_first
    try:
        return select.choose(run, group, settings, now, page.beat, check_first=check_first)
    except Damaged as error:
        raise Refused(str(error)) from None


def _note_files_in_arguments() -> None:
    """Count the files that the arguments name as read. With no supervisor, reads before `start` were not seen."""
    for word in sys.argv[1:]:
        configs.note_read(os.path.abspath(word.rpartition("=")[2]))


def _training_state(
    run: RunDir,
    group: Group,
    reporter: Reporter,
    settings: Settings,
    started_with: Mapping[str, Any],
    ordered: OrderedReduction,
    observers: Observers,
    patches: contextlib.ExitStack,
    had_group: bool,
) -> TrainingState:
    """Build the state's components, and patch the loaders, DDP and the optimizers to report to them.

    `had_group` says that the script made the process group, and so may have made DDP wrappers already.
    """
    count = settings.logical_ranks
    exact_reduction = started_with["exact_reduction"]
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
        group, reporter, changes, in_use, gradients, logical, started_with, settings.time_limit
    )
    if not state.random.reseed:
        patches.callback(seeking.install())
    patches.callback(worker_seeds.install(state.data.worker_draws))
    return state


def _step_observers(
    state: TrainingState,
    run: RunDir,
    manifest: Manifest | None,
    watch: DivergenceWatch,
    patches: contextlib.ExitStack,
) -> list[Observer]:
    """Build the log of fingerprints, which checks the steps that are made again, and in a replay its observer."""
    reporter = state.reporter
    rank = state.group.rank
    first_step = manifest.step if manifest else 0
    plan = trace.plan_of_this_rank()
    if plan and plan.replay:
        replayer = Replayer(state, plan.replay)
        patches.callback(optimizer_steps.install(replayer.optimizer_begins, before=True))
        expected = fingerprints.of_run(RunDir(Path(plan.replay.run_dir)), rank, first_step)
        return [StepLog(reporter, rank, expected, replayer.compared), replayer]

    def compared(step: int, has_matched: bool) -> None:
        if not has_matched:
            reporter.proved(step, matched=False)
        else:
            reporter.tell(f"steps {first_step + 1} to {step} were made again, with the same fingerprints")

    expected = {}
    if manifest and manifest.processes == state.group.size and not watch.is_replay:
        expected = fingerprints.of_attempt(run.attempt(manifest.attempt), rank, first_step)
    return [StepLog(reporter, rank, expected, compared)]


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
