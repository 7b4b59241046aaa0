"""From `resumer.start` to a session: join the ranks, find the run, and choose where to go on from."""

from __future__ import annotations

import os
import time
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from resumer.checkpoint import check
from resumer.checkpoint.commit import Desk
from resumer.checkpoint.manifest import FORMAT, Manifest
from resumer.checkpoint.read import Checkpoint
from resumer.checkpoint.write import Previous
from resumer.errors import Damaged, InputError, Refused
from resumer.runs.board import ENV_ATTEMPT, Board
from resumer.runs.directory import AttemptDir, RunDir
from resumer.runs.records import Identity, Progress, Settings
from resumer.training import bare, randomness, restart
from resumer.training.data import workers
from resumer.training.journal import Journal
from resumer.training.reduction import Wrappers
from resumer.training.restart import Choice
from resumer.training.restore import Restorer
from resumer.training.saver import Saver
from resumer.training.session import Parts, Session
from resumer.training.world import World

SHARE_SECONDS = 15.0


def open_session(
    run_dir: Path, seed: int | None, own: Settings, exact_reduction: bool
) -> tuple[Session, Identity]:
    """`run_dir` and `own` are the script's. Under `resumer submit` the job's take their place."""
    board, grouped = Board.of_this_rank(), dist.is_initialized()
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
    world = World(settings.gpus, supervised=attempt is not None)
    if settings.logical_ranks and settings.logical_ranks < world.size:
        raise InputError(
            f"logical_ranks is {settings.logical_ranks}, but there are {world.size} processes. Use fewer."
        )
    if attempt is None:
        world.on_first(lambda: bare.prepare(run))
    identity = world.on_first(run.identity)
    if attempt is None:
        _require_shared(run, identity, world)

    seed = identity.seed if seed is None else seed
    now = world.broadcast(restart.started_with(world, settings, seed, exact_reduction))
    choice = _choose(run, world, settings, now, board)
    records = None
    if attempt is None:

        def begin_attempt() -> int:
            nonlocal records
            records = bare.BareAttempt(run, world.size, board)
            return records.folder.number

        attempt = run.attempt(world.on_first(begin_attempt))
    desk = Desk(run, attempt.number)
    unfinished = world.on_first(desk.take_over)
    if world.on_first(lambda: check.candidates(run.checkpoints)) != choice.seen:
        choice = _choose(run, world, settings, now, board)  # An earlier attempt was still at work.

    manifest, ranks = choice.manifest, settings.logical_ranks or world.size
    step = manifest.step if manifest else 0
    progress = Progress(step, step, ranks, inexact=list(manifest.inexact) if manifest else [])
    journal = Journal(run, attempt, world.rank, progress)
    template = Manifest(FORMAT, identity.id, 0, ranks, 0.0, [], attempt.number, world.nodes, world.size, now)
    saver = Saver(world, desk, settings, journal, board, template)
    restorer = None
    if choice.candidate and manifest:
        restorer = Restorer(Checkpoint(choice.candidate.path, manifest, board.beat), world)
        saver.previous = Previous(choice.candidate.path, {e.name: e for e in manifest.files if e.content})
    world.on_first(lambda: _announce(choice, unfinished, desk, journal, now, world))

    randomness.seed_process(seed)
    workers.protect()
    wrappers = Wrappers(fix=exact_reduction and not settings.logical_ranks, search=grouped)
    if not exact_reduction and world.size > 2 and world.rank == 0:
        journal.warn("exact_reduction is off, so a resumed run will drift from an uninterrupted one.")
    if world.device.type == "cuda" and not torch.are_deterministic_algorithms_enabled() and world.rank == 0:
        journal.warn("some GPU kernels are not deterministic. For exact resumes, pass deterministic=True.")
    return Session(Parts(run, world, settings, board, journal, saver, wrappers, records), restorer), identity


def _choose(run: RunDir, world: World, settings: Settings, now: dict[str, object], board: Board) -> Choice:
    try:
        return restart.choose(run, world, settings, now, board.beat)
    except Damaged as error:
        raise Refused(str(error)) from None


def _require_shared(run: RunDir, identity: Identity, world: World) -> None:
    deadline = time.monotonic() + SHARE_SECONDS
    while not (seen := run.exists() and run.identity().id == identity.id) and time.monotonic() < deadline:
        time.sleep(0.2)
    if apart := world.gather_any(None if seen else world.host):
        raise Refused(
            f"{', '.join(sorted(set(apart)))} cannot see the run directory {run.path} as rank 0 does. "
            "Every node must share it: set run_dir to a folder on a shared file system."
        )


def _announce(
    choice: Choice, unfinished: list[int], desk: Desk, journal: Journal, now: dict[str, object], world: World
) -> None:
    for step in unfinished:
        journal.tell(f"skipping an incomplete checkpoint of step {step}", "skipped", step=step)
    for candidate, problem in choice.damaged:
        aside = desk.set_aside(candidate.path)
        journal.warn(f"{candidate.path.name} is damaged: {problem}. It was set aside as {aside.name}.")
    if manifest := choice.manifest:
        journal.tell(f"resuming from step {manifest.step}", "resumed", step=manifest.step)
        for note in restart.differences(manifest, now, world):
            journal.warn(note)
        if not manifest.elastic and manifest.world_size != world.size:
            journal.inexact(
                f"it went from {manifest.world_size} to {world.size} ranks at step {manifest.step}."
            )
    else:
        journal.tell("starting from step 0", "started")
    journal.flush(journal.progress.step)
