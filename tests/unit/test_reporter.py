"""A rank's reporter, which the training thread and the saving thread share."""

import threading
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from resumer.ipc.status_page import RankStatus
from resumer.rundir import legacy
from resumer.rundir.findings import Found
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Progress
from resumer.snapshot import scopes
from resumer.training.records.reporter import Reporter

PATIENCE_SECONDS = 0.2


@pytest.fixture
def reporters(tmp_path):
    """Those of ranks 0 and 1."""
    run, store = RunDir(tmp_path / "run"), dist.HashStore()
    run.create("run")
    attempt = run.new_attempt()
    groups = [SimpleNamespace(rank=rank, size=2, store=store) for rank in range(2)]
    return [Reporter(run, attempt, group, RankStatus(), Progress()) for group in groups]


def meanwhile(monkeypatch, work):
    """Run `work` on another thread in the middle of the next finding. It may have to wait for that to end."""
    thread = threading.Thread(target=work)

    def covers(*_):
        monkeypatch.undo()
        thread.start()
        thread.join(PATIENCE_SECONDS)
        return False

    monkeypatch.setattr(scopes, "covers", covers)
    return thread


def test_findings_of_two_threads_are_both_kept(reporters, monkeypatch):
    first = reporters[0]
    thread = meanwhile(monkeypatch, lambda: first.inexact("another batch"))
    first.found(Found.UNSEEN, "a queue", "queue")
    thread.join()
    assert {finding.text for finding in first.progress.findings} == {"another batch", "a queue"}


def test_a_commit_has_the_note_that_another_thread_is_taking_in(reporters, monkeypatch):
    first, second = reporters
    second.found(Found.UNSEEN, "a queue", "queue")
    committed = []

    def commit():
        first.collect()
        committed.extend(first.progress.findings)

    thread = meanwhile(monkeypatch, commit)
    first.collect()
    thread.join()
    assert [finding.text for finding in committed] == ["a queue"]


def test_a_resume_is_proved_only_while_every_rank_has_matched(reporters):
    first, second = reporters
    first.resumed()
    first.proved(5, matched=True)
    first.proved(9, matched=True)
    assert (first.progress.proof, first.progress.proved_resumes) == (None, 0)
    second.proved(5, matched=True)
    first.collect()
    assert (first.progress.proof, first.progress.proved_resumes) == ("matched", 1)
    second.proved(9, matched=False)
    first.collect()
    assert (first.progress.proof, first.progress.proved_resumes) == ("differed", 0)


def test_a_record_with_no_counts_claims_one_proof_for_all_its_attempts():
    listed = [{"kind": kind, "text": "", "name": ""} for kind in ("proved", "resumed")]
    record = legacy.migrated({"findings": listed}, attempt=5)
    assert (record["proved_resumes"], record["resumes"]) == (1, 4)
