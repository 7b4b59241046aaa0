"""Build a rank's run for `resumer.start`, in one sequence, and close it when the process exits."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import sys
from dataclasses import replace
from pathlib import Path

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
from resumer.training.checks import kernels
from resumer.training.checks.auditor import Auditor
from resumer.training.checks.platform import PlatformCheck
from resumer.training.checks.prover import Prover
from resumer.training.checks.step_log import StepLog
from resumer.training.checks.tracing import Replayer, Tracer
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
    had_group = dist.is_initialized()
    attempt = _Attempt(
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


class _Attempt:
    """The start of a rank's attempt. Making one meets the other ranks, and chooses the checkpoint. Collective."""

    def __init__(
        self,
        patches: contextlib.ExitStack,
        settings: Settings,
        run_dir: Path | None,
        seed: int | None,
        *,
        exact_reduction: bool,
        reseed: bool,
        join_group: bool,
    ) -> None:
        self.patches = patches
        self._given_seed = seed
        folder = AttemptDir.at(os.environ[ENV_ATTEMPT]) if os.environ.get(ENV_ATTEMPT) else None
        self._is_bare = folder is None
        launch = None
        if folder:
            launch = folder.launch()
            assert launch is not None, "the supervisor has read it on this node"
            settings = _job_settings(launch, settings)
            run_dir = folder.run.path
        else:
            plain_errors.install()  # It stays, to print the error with which `resumer.start` may fail.

        # Meet the other ranks, and find the run directory.
        page = RankStatus.of_this_rank()
        self._will_join = join_group or bool(settings.logical_ranks)
        group = self.group = Group(
            settings.gpus, not self._is_bare, launchers.meet(), will_join=self._will_join
        )
        run = self.run = RunDir(run_dir or group.on_first(bare.default_run_dir))
        _check_logical_ranks(settings, group, reseed=reseed)
        self.settings = group.on_first(lambda: bare.prepare(run, settings)) if self._is_bare else settings
        self.identity = group.on_first(run.identity)
        if self._is_bare:
            bare.require_shared(run, self.identity, group)

        # Choose the checkpoint, and take the right to commit from any earlier attempt.
        self._seed = None
        if reseed:
            self._seed = self.identity.seed if seed is None else seed
        own = select.started_with(group, self.settings, self._seed, exact_reduction, _arguments(launch, run))
        self.started_with = group.broadcast(own)
        self.choice = self._choose(page, launch)
        self.own_records = None
        if folder is None:
            folder, self.own_records = bare.begin_attempt(run, group, page)
            patches.callback(exit_status.install(folder.exit_statuses))
        self.workspace = DirectoryStore(run, folder.number)
        self._unfinished = group.on_first(self.workspace.fence)
        if group.on_first(lambda: check.candidates(run.checkpoints)) != self.choice.seen:
            self.choice = self._choose(page, launch)  # An earlier attempt was still at work.
        self._ranks = self.settings.logical_ranks or group.size
        self.reporter = Reporter(run, folder, group, page, self.choice.first_progress(self._ranks))

    def _choose(self, page: RankStatus, launch: Launch | None) -> select.Selection:
        check_first = launch is None or launch.check_first
        try:
            return select.choose(
                self.run, self.group, self.settings, self.started_with, page.beat, check_first=check_first
            )
        except Damaged as error:
            raise Refused(str(error)) from None

    def settle_kernels(self, deterministic: bool | None) -> kernels.Determinism:
        """Choose the kernels, and then make torch's process group, which reads their variables."""
        older = OlderWays.of(self.identity)
        manifest = self.choice.manifest
        asked = kernels.asked_for(deterministic)
        can_be_strict = not self.settings.warn_only and not (self._is_bare and older.has_strict_kernels)
        chosen = kernels.choose(asked, manifest.started_with if manifest else {}, can_be_strict=can_be_strict)
        self.started_with |= chosen
        if chosen["deterministic"] and not older.lacks_kernel_variables:
            kernel_variables.add()
            self.patches.callback(kernel_variables.withdraw)
        else:
            kernel_variables.withdraw()
        if self._will_join or older.always_joins_group:
            self.group.join()
        return kernels.Determinism(
            chosen,
            self.reporter,
            self.patches,
            by_default=asked is None,
            begins_strict=older.has_strict_kernels,
        )

    def announce_and_seed(self) -> None:
        """Say where the attempt starts from, seed the process, and show the script its files as of then."""
        reporter = self.reporter
        select.announce(
            self.choice, self._unfinished, self.workspace, reporter, self.started_with, self.group
        )
        if self.choice.manifest:
            self.started_with = select.carried_on(self.choice.manifest, self.started_with)
        if self._seed is not None:
            randomness.seed_process(self._seed)
        elif self._given_seed is not None:
            reporter.warn(
                "with reseed=False resumer seeds nothing, so the seed that resumer.start got is not used."
            )
        for word in sys.argv[1:]:  # With no supervisor, it was not seen whether the script has read these.
            configs.note_read(os.path.abspath(word.rpartition("=")[2]))
        if view.current is None:
            self.patches.callback(view.View(self.run, reporter.attempt.number, self.group.rank, ()).install())

    def manifest_template(self) -> Manifest:
        """Return the fields that all of this attempt's manifests share."""
        return Manifest(
            FORMAT,
            self.identity.id,
            step=0,
            world_size=self._ranks,
            created=0.0,
            files=[],
            attempt=self.reporter.attempt.number,
            nodes=self.group.nodes,
            processes=self.group.size,
            started_with=self.started_with,
            keep=self.settings.keep,
            keep_every=self.settings.keep_every,
            keep_best=self.settings.keep_best,
        )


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


def _training_state(
    attempt: _Attempt, ordered: OrderedReduction, observers: Observers, *, had_group: bool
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
    patches.callback(worker_seeds.install(state.data.worker_draws))
    return state


def _step_observers(
    attempt: _Attempt, checkpointer: Checkpointer, determinism: kernels.Determinism, *, is_replay: bool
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
