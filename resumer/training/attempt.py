"""Begin a rank's attempt: meet the other ranks, choose the checkpoint, and shut earlier attempts out."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from dataclasses import replace
from pathlib import Path

from resumer.checkpoint import check
from resumer.checkpoint.directory_store import DirectoryStore
from resumer.checkpoint.format.manifest import FORMAT, Manifest
from resumer.errors import Damaged, InputError, Refused
from resumer.files import configs, view
from resumer.ipc.status_page import ENV_ARGUMENTS, ENV_ATTEMPT, RankStatus
from resumer.job import placeholders, secrets
from resumer.patches import before_script, unsupervised
from resumer.rundir.layout import AttemptDir, RunDir
from resumer.rundir.legacy import OlderWays
from resumer.rundir.records import Launch, Settings
from resumer.training import bare, launchers
from resumer.training.checks import kernels
from resumer.training.coordination.group import Group
from resumer.training.records.reporter import Reporter
from resumer.training.restore import select
from resumer.training.state import randomness


class AttemptStart:
    """What the rest of the run is built from. Making one is collective."""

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
            unsupervised.print_errors_plainly()  # It stays, to print the error with which `resumer.start` may fail.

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
            patches.callback(unsupervised.record_exit_status(folder.exit_statuses))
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
            before_script.add_kernel_variables()
            self.patches.callback(before_script.withdraw_kernel_variables)
        else:
            before_script.withdraw_kernel_variables()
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
