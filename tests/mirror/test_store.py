"""Who may write to a mirror, and what no owner removes."""

import os
import shutil
import threading

from resumer.checkpoint import check
from resumer.mirror import contents
from resumer.mirror.bucket import Bucket
from resumer.rundir import files, presence
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Process


def held(site):
    return [(place.term, place.step) for place in contents.places(Bucket(str(site.mirror)))]


def step_and_label(run):
    manifest = check.newest_manifest(run.checkpoints)
    return manifest.step, manifest.values["label"]


def test_going_on_from_an_older_step_keeps_the_later_ones_for_good(site, capsys):
    site.save(site.submit(), 10, 20, 25, label=1)
    older = site.pull("older", "--step", 10)
    assert "later steps [20, 25]. To pull one, pass --owner 1" in capsys.readouterr().out
    site.save(older, 13, label=2)
    assert step_and_label(site.pull("a")) == (13, 2)
    assert step_and_label(site.pull("b", "--step", 20)) == (20, 1)
    site.save(older, 20, 27, 28, label=2)
    assert step_and_label(site.pull("c", "--step", 20)) == (20, 2)
    site.save(site.pull("third"), 29, label=3)
    assert held(site) == [(1, 10), (1, 20), (1, 25), (2, 20), (3, 29)]
    assert step_and_label(site.pull("d", "--step", 20, "--owner", 1)) == (20, 1)
    assert step_and_label(site.pull("e", "--step", 25)) == (25, 1)


def test_going_back_to_an_earlier_owners_checkpoint_keeps_the_later_owners(site):
    site.save(site.submit(), 10, 25)
    site.save(site.pull("second", "--step", 10), 13)
    site.save(site.pull("third", "--step", 25), 26, 27)
    assert held(site) == [(1, 10), (1, 25), (2, 13), (3, 27)]


def test_a_copy_of_the_project_never_writes_to_the_originals_mirror(site):
    original = site.submit()
    site.save(original, 10)
    copy = RunDir(shutil.copytree(site.project, site.folder / "copy", symlinks=True) / "runs/job")
    assert not site.save(copy, 20)
    assert f"a copy of {original.path}" in copy.mirrored().error
    assert site.save(original, 15)
    shutil.rmtree(site.project)
    assert not site.save(copy, 30)
    assert held(site) == [(1, 10), (1, 15)]


def test_a_moved_project_keeps_its_mirror_and_shuts_out_older_copies(site):
    site.save(site.submit(), 10, 11)
    copy = RunDir(shutil.copytree(site.project, site.folder / "copy", symlinks=True) / "runs/job")
    moved = RunDir(site.project.rename(site.folder / "moved") / "runs/job")
    assert site.save(moved, 12, 13)
    assert not site.save(copy, 20)
    assert [step for _, step in held(site)] == [10, 13]


def test_senders_take_turns(site):
    run = site.submit()
    second = threading.Thread(target=site.save, args=(run, 10))
    with presence.lock_for_sending(run.path):
        second.start()
        second.join(1)
        assert second.is_alive() and held(site) == []
    second.join()
    assert held(site) == [(1, 10)]


def test_a_sender_that_was_killed_here_or_on_another_node_holds_nobody_up(site):
    run = site.submit()
    path = run.path / ".mirror.lock"
    files.write_record(path, Process(os.uname().nodename, os.getpid(), "an earlier process"))
    assert site.save(run, 10)
    files.write_record(path, Process("another-node", 1, ""))
    os.utime(path, (0, 0))
    assert site.save(run, 20)
