"""From `resumer.start` to a session: join the ranks, find the run, and choose where to go on from."""

from __future__ import annotations

import os
import time
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from resumer.checkpoint import check
from resumer.checkpoint.commit import AttemptWorkspace
from resumer.checkpoint.format.manifest import FORMAT, Manifest
from resumer.checkpoint.reader import Checkpoint
from resumer.checkpoint.writer import Previous
from resumer.errors import Damaged, InputError, Refused
from resumer.ipc.status_page import ENV_ATTEMPT, RankStatus
from resumer.rundir.layout import AttemptDir, RunDir
from resumer.rundir.records import Identity, Progress, Settings
from resumer.training import bare
from resumer.training.checkpointer import select
from resumer.training.checkpointer.restore import Restorer
from resumer.training.checkpointer.save import Saver
from resumer.training.checkpointer.select import Selection
from resumer.training.coordination.group import Group
from resumer.training.patches import loader_workers
from resumer.training.patches.ddp import Wrappers
from resumer.training.reporter import Reporter
from resumer.training.session import Parts, Session
from resumer.training.state import randomness

SHARE_SECONDS = 15.0


def open_session(
    run_dir: Path, seed: int | None, own: Settings, exact_reduction: bool
) -> tuple[Session, Identity]:
    """`run_dir` and `own` are the script's. Under `resumer submit` the job's take their place."""
    page, grouped = RankStatus.of_this_rank(), dist.is_initialized()
    attempt: AttemptDir | None = None
    settings, run = own, RunDir(run_dir)
    if supervised := os.environ.get(ENV_ATTEMPT):
        attempt = AttemptDir(Path(supervised), int(Path(supervised).name))
        launch = attempt.launch()
        assert launch is not None, "the supervisor has read it on this node"
        settings = replace(
            launch.settings, allow_changes=[*launch.settings.allow_changes, *own.allow_changes]
        )
        run = RunDir(attempt.path.parent.parent)
    else:
        bare.explain_errors()
    group = Group(settings.gpus, supervised=attempt is not None)
    if settings.logical_ranks and settings.logical_ranks < group.size:
        raise InputError(
            f"logical_ranks is {settings.logical_ranks}, but there are {group.size} processes. Use fewer."
        )
    if attempt is None:
        group.on_first(lambda: bare.prepare(run))
    identity = group.on_first(run.identity)
    if attempt is None:
        _require_shared(run, identity, group)

    seed = identity.seed if seed is None else seed
    now = group.broadcast(select.started_with(group, settings, seed, exact_reduction))
    choice = _choose(run, group, settings, now, page)
    records = None
    if attempt is None:

        def begin_attempt() -> int:
            nonlocal records
            records = bare.BareAttempt(run, group.size, page)
            return records.folder.number

        attempt = run.attempt(group.on_first(begin_attempt))
    workspace = AttemptWorkspace(run, attempt.number)
    unfinished = group.on_first(workspace.take_over)
    if group.on_first(lambda: check.candidates(run.checkpoints)) != choice.seen:
        choice = _choose(run, group, settings, now, page)  # An earlier attempt was still at work.

    manifest, ranks = choice.manifest, settings.logical_ranks or group.size
    step = manifest.step if manifest else 0
    progress = Progress(step, step, ranks, inexact=list(manifest.inexact) if manifest else [])
    reporter = Reporter(run, attempt, group.rank, progress)
    template = Manifest(FORMAT, identity.id, 0, ranks, 0.0, [], attempt.number, group.nodes, group.size, now)
    saver = Saver(group, workspace, settings, reporter, page, template)
    restorer = None
    if choice.candidate and manifest:
        restorer = Restorer(Checkpoint(choice.candidate.path, manifest, page.beat), group)
        saver.previous = Previous(choice.candidate.path, {e.name: e for e in manifest.files if e.content})
    group.on_first(lambda: _announce(choice, unfinished, workspace, reporter, now, group))

    randomness.seed_process(seed)
    loader_workers.protect()
    wrappers = Wrappers(fix=exact_reduction and not settings.logical_ranks, search=grouped)
    if not exact_reduction and group.size > 2 and group.rank == 0:
        reporter.warn("exact_reduction is off, so a resumed run will drift from an uninterrupted one.")
    if group.device.type == "cuda" and not torch.are_deterministic_algorithms_enabled() and group.rank == 0:
        reporter.warn("some GPU kernels are not deterministic. For exact resumes, pass deterministic=True.")
    return Session(Parts(run, group, settings, page, reporter, saver, wrappers, records), restorer), identity


def _choose(
    run: RunDir, group: Group, settings: Settings, now: dict[str, object], page: RankStatus
) -> Selection:
    try:
        return select.choose(run, group, settings, now, page.beat)
    except Damaged as error:
        raise Refused(str(error)) from None


def _require_shared(run: RunDir, identity: Identity, group: Group) -> None:
    deadline = time.monotonic() + SHARE_SECONDS
    while not (seen := run.exists() and run.identity().id == identity.id) and time.monotonic() < deadline:
        time.sleep(0.2)
    if apart := group.gather_any(None if seen else group.host):
        raise Refused(
            f"{', '.join(sorted(set(apart)))} cannot see the run directory {run.path} as rank 0 does. "
            "Every node must share it: set run_dir to a folder on a shared file system."
        )


def _announce(
    choice: Selection,
    unfinished: list[int],
    workspace: AttemptWorkspace,
    reporter: Reporter,
    now: dict[str, object],
    group: Group,
) -> None:
    for step in unfinished:
        reporter.tell(f"skipping an incomplete checkpoint of step {step}", "skipped", step=step)
    for candidate, problem in choice.damaged:
        aside = workspace.set_aside(candidate.path)
        reporter.warn(f"{candidate.path.name} is damaged: {problem}. It was set aside as {aside.name}.")
    if manifest := choice.manifest:
        reporter.tell(f"resuming from step {manifest.step}", "resumed", step=manifest.step)
        for note in select.differences(manifest, now, group):
            reporter.warn(note)
        if not manifest.elastic and manifest.world_size != group.size:
            reporter.inexact(
                f"it went from {manifest.world_size} to {group.size} ranks at step {manifest.step}."
            )
    else:
        reporter.tell("starting from step 0", "started")
    reporter.flush(reporter.progress.step)
