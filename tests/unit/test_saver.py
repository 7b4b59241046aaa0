"""One save among three ranks, from captured state to commit."""

from unittest import mock

import pytest
import torch

import resumer
from resumer.checkpoint import check
from resumer.checkpoint.directory_store import DirectoryStore
from resumer.checkpoint.format import rankfile
from resumer.checkpoint.format.manifest import FORMAT, Manifest
from resumer.checkpoint.format.trees import State
from resumer.errors import Superseded
from resumer.ipc.status_page import RankStatus
from resumer.rundir.findings import Finding, Found
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Progress, Settings
from resumer.training.base.component import Capture
from resumer.training.records.reporter import Reporter
from resumer.training.save.saver import Saver
from resumer.training.save.tiers import DiskTier
from tests.support.threads import on_ranks


@pytest.fixture
def run(tmp_path):
    (run := RunDir(tmp_path / "run")).create("run")
    DirectoryStore(run, run.new_attempt().number).fence()
    return run


def saver_of(run, group):
    reporter = Reporter(run, run.attempt(1), group, RankStatus(), Progress())
    template = Manifest(FORMAT, run.identity().id, 0, group.size, 0.0, [], 1)
    disk = DiskTier(DirectoryStore(run, 1), Settings(), reporter, None)
    return Saver(group, disk, reporter, template, watch=mock.Mock(), best=mock.Mock())


def save(saver, step, background=False):
    (state := State()).add("values", {"same": torch.arange(9), "own": torch.tensor(saver.group.rank)})
    saver.begin(Capture(step, state, {saver.group.rank: State()}), background=background)
    return saver.settle()


@pytest.mark.parametrize("background", [False, True])
def test_what_differs_is_stored_per_rank_with_every_ranks_notes(run, background):
    def work(group):
        saver = saver_of(run, group)
        if group.rank == 2:
            saver.reporter.inexact("only here")
        return save(saver, 5, background).folder.path, saver.differing

    assert on_ranks(work) == [(run.checkpoints / "step-000000005", ["values/own"])] * 3
    assert [resumer.load(run.path, rank=rank)["values"]["own"].item() for rank in range(3)] == [0, 1, 2]
    assert (
        check.newest_manifest(run.checkpoints).findings == [Finding(Found.DIFFERS, "only here")]
        and run.saved().step == 5
    )


def test_one_ranks_failure_fails_the_save_on_all_and_the_next_one_works(run, monkeypatch):
    write = rankfile.write

    def failing(path, metadata, *rest):
        if (metadata["rank"], metadata["step"]) == ("1", "1"):
            raise OSError(28, "No space left on device")
        return write(path, metadata, *rest)

    def work(group):
        saver = saver_of(run, group)
        return save(saver, 1).error, save(saver, 2).error

    monkeypatch.setattr(rankfile, "write", failing)
    assert on_ranks(work) == [("rank 1 on here: [Errno 28] No space left on device", None)] * 3
    assert [candidate.step for candidate in check.candidates(run.checkpoints)] == [2]


def test_every_rank_of_a_superseded_attempt_is_told(run):
    DirectoryStore(run, run.new_attempt().number).fence()

    def work(group):
        with pytest.raises(Superseded):
            save(saver_of(run, group), 1)

    on_ranks(work)
    assert check.candidates(run.checkpoints) == []
