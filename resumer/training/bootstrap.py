"""From `resumer.start` to a run: join the ranks, find the run directory, and select a checkpoint."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.distributed as dist

from resumer.checkpoint import check
from resumer.checkpoint.format.manifest import FORMAT, Manifest
from resumer.checkpoint.stores.directory import DirectoryStore
from resumer.errors import InputError, Refused
from resumer.ipc.status_page import ENV_ATTEMPT, RankStatus
from resumer.job import placeholders, secrets
from resumer.patches import (
    exit_status,
    kernel_variables,
    opened_files,
    plain_errors,
)
from resumer.rundir import files
from resumer.rundir.findings import Finding, Found
from resumer.rundir.layout import AttemptDir, RunDir
from resumer.rundir.records import Identity, Settings
from resumer.training import bare, launchers
from resumer.training.assembly import Started, assemble
from resumer.training.bare import BareAttempt
from resumer.training.checks import kernels
from resumer.training.coordination.group import Group
from resumer.training.records.reporter import Reporter
from resumer.training.restore import select, starting_point
from resumer.training.run import Run
from resumer.training.save.saver import Saver
from resumer.training.state import randomness


@dataclass(frozen=True)
class Options:
    """The arguments of `resumer.start`. Under `resumer submit`, the job's replace `run_dir` and `settings`."""

    run_dir: Path | None
    settings: Settings
    seed: int | None
    deterministic: bool | None
    exact_reduction: bool
    reseed: bool
    join_group: bool


def build(options: Options) -> Run:
    """Collective. If it fails, the patches that it has installed are undone."""
    attempt, settings = _locate(options)
    if attempt is None:
        plain_errors.install()  # It stays, to print the error with which this function may fail.
    with contextlib.ExitStack() as patches:
        page, grouped = RankStatus.of_this_rank(), dist.is_initialized()
        will_join = options.join_group or bool(settings.logical_ranks)
        group = Group(settings.gpus, attempt is not None, launchers.meet(), will_join=will_join)
        if attempt:
            run = RunDir(attempt.path.parent.parent)
        else:
            run = RunDir(options.run_dir or group.on_first(bare.default_run_dir))
        if settings.logical_ranks and settings.logical_ranks < group.size:
            raise InputError(
                f"logical_ranks is {settings.logical_ranks}, but there are {group.size} processes. Use fewer."
            )
        if settings.logical_ranks and not options.reseed:
            raise InputError("logical ranks each need a random stream of their own. Remove reseed=False.")
        if attempt is None:
            settings = group.on_first(lambda: bare.prepare(run, options.settings))
        identity = group.on_first(run.identity)
        if attempt is None:
            _require_shared(run, identity, group)
        seed = (identity.seed if options.seed is None else options.seed) if options.reseed else None
        now = group.broadcast(
            select.started_with(
                group, settings, seed, options.exact_reduction, _arguments(attempt, run, identity)
            )
        )
        check_first = not (attempt and (launch := attempt.launch()) and not launch.check_first)
        choice, own_records = starting_point.choose(run, group, settings, now, page, check_first), None
        own_attempt = attempt is None
        if attempt is None:
            attempt, own_records = _begin_bare_attempt(run, group, page)
            patches.callback(exit_status.install(attempt.exit_statuses))
        workspace = DirectoryStore(run, attempt.number)
        unfinished = group.on_first(workspace.fence)
        if group.on_first(lambda: check.candidates(run.checkpoints)) != choice.seen:
            # An earlier attempt was still at work.
            choice = starting_point.choose(run, group, settings, now, page, check_first)

        ranks = settings.logical_ranks or group.size
        reporter = Reporter(run, attempt, group, page, starting_point.first_progress(choice, ranks))
        asked = options.deterministic
        if asked is None and torch.are_deterministic_algorithms_enabled():  # by the script itself
            asked = None if torch.is_deterministic_algorithms_warn_only_enabled() else True
        earlier = choice.manifest.started_with if choice.manifest else {}
        can_be_strict = not settings.warn_only and not (own_attempt and identity.older_launch)
        now |= kernels.choose(asked, earlier, can_be_strict=can_be_strict)
        if now["deterministic"] and not identity.older_launch:
            kernel_variables.add()
            patches.callback(kernel_variables.withdraw)
        else:
            kernel_variables.withdraw()
        if will_join or identity.older_launch:
            group.join()
        determinism = kernels.Determinism(
            now, reporter, patches, by_default=asked is None, older_launch=identity.older_launch
        )
        memory = starting_point.open_memory_tier(choice, group, settings, reporter)
        changes = group.on_first(
            lambda: starting_point.announce(choice, unfinished, workspace, reporter, now, group)
        )
        new = (Finding(Found.CHANGED, each) for each in changes if each not in reporter.progress.changes)
        reporter.progress.findings = [*reporter.progress.findings, *new]
        for change in select.allowed_changes(choice.manifest, now) if choice.manifest else ():
            reporter.changed(change)
        now = select.carried_on(choice.manifest, now)
        template = Manifest(
            FORMAT, identity.id, 0, ranks, 0.0, [], attempt.number, group.nodes, group.size, now
        )
        template = replace(
            template, keep=settings.keep, keep_every=settings.keep_every, keep_best=settings.keep_best
        )
        saver = Saver(group, workspace, settings, reporter, template)
        if seed is not None:
            randomness.seed_process(seed)
        if not options.reseed and options.seed is not None:
            reporter.warn(
                "with reseed=False resumer seeds nothing, so the seed that resumer.start got is not used."
            )
        started = Started(
            run, settings, now, choice, saver, memory, determinism, own_records, had_group=grouped
        )
        _note_files_in_arguments()
        return assemble(started, patches)


def _note_files_in_arguments() -> None:
    """With no supervisor, what the script read before `resumer.start` was not seen."""
    for path in (
        os.path.abspath(word.rpartition("=")[2])
        for word in sys.argv[1:]
        if word.endswith(opened_files.SUFFIXES)
    ):
        opened_files.read.setdefault(path, opened_files.digest(path))


def _arguments(attempt: AttemptDir | None, run: RunDir, identity: Identity) -> list[str]:
    """The script's, with the job's placeholders put back: they stand for another text in a fork or a moved run."""
    given, launch = secrets.hide_arguments(sys.argv[1:], os.environ), attempt.launch() if attempt else None
    if launch and identity.placeholders:
        written = launch.target[2:]
        filled = [placeholders.fill_argument(each, run.path, identity.name, os.environ) for each in written]
        if given == secrets.hide_arguments(filled, os.environ):
            return secrets.hide_arguments(written, os.environ)
    return given


def _locate(options: Options) -> tuple[AttemptDir | None, Settings]:
    """The attempt that a supervisor has begun, if there is one, and the settings that hold."""
    if not (supervised := os.environ.get(ENV_ATTEMPT)):
        return None, options.settings
    attempt = AttemptDir(Path(supervised), int(Path(supervised).name))
    launch = attempt.launch()
    assert launch is not None, "the supervisor has read it on this node"
    allowed = [*launch.settings.allow_changes, *options.settings.allow_changes]
    ordered = "ordered" in (launch.settings.reduction, options.settings.reduction)
    settings = replace(launch.settings, allow_changes=allowed, reduction="ordered" if ordered else "backend")
    return attempt, settings


def _begin_bare_attempt(run: RunDir, group: Group, page: RankStatus) -> tuple[AttemptDir, BareAttempt | None]:
    made: list[BareAttempt] = []

    def begin() -> int:
        made.append(BareAttempt(run, group.size, page))
        return made[0].folder.number

    return run.attempt(group.on_first(begin)), made[0] if made else None


def _require_shared(run: RunDir, identity: Identity, group: Group) -> None:
    deadline = time.monotonic() + files.CACHE_SECONDS
    while not (seen := run.exists() and run.identity().id == identity.id) and time.monotonic() < deadline:
        time.sleep(0.2)
    if apart := group.gather_any(None if seen else group.host):
        raise Refused(
            f"{', '.join(sorted(set(apart)))} cannot see the run directory {run.path} as rank 0 does. "
            "Every node must share it: set run_dir to a folder on a shared file system."
        )
