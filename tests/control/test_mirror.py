"""A run's second home, on a real S3 server."""

import dataclasses
import itertools
import json
import os
import shutil
from dataclasses import replace

import certifi
import pytest
import torch

import resumer
from resumer.checkpoint import check
from resumer.checkpoint.format import manifest as manifests
from resumer.cli.main import main
from resumer.errors import Damaged
from resumer.job.load import load_recorded
from resumer.job.spec import Checkpointing, Job
from resumer.mirror import contents, pull, sender
from resumer.mirror.bucket import Bucket, Unreachable
from resumer.mirror.sender import Sender
from resumer.rundir.layout import RunDir
from tests.support import s3, toy
from tests.support.project import Project
from tests.support.slurm import preempt


@pytest.mark.long
def test_a_run_goes_on_elsewhere_from_the_bucket_alone_and_the_old_copy_is_fenced(
    project, url, tmp_path, capsys
):
    project.job({"hold": [5], "length": 16}, mirror=url, procs_per_node=1)
    process = project.start()
    project.holding(5, count=1)
    pausing = project.popen(project.python, "-m", "resumer", "pause", "job.yaml")
    project.wait_for(lambda: project.run.attempt(1).record().scheduler_word, "the request")
    project.release(5)
    assert (pausing.wait(), process.wait(), project.status()["mirror"]["step"]) == (0, 0, 5)
    assert torch.equal(*(resumer.load(each)["model"]["last.bias"] for each in (url, project.run.path)))
    assert main(["checkpoints", url, "--json"]) == 0
    assert [(each["step"], each["ok"]) for each in json.loads(capsys.readouterr().out)] == [(5, True)]

    project.folder.rename(away := tmp_path / "away")
    other = Project(tmp_path / "other")
    other.resumer("pull", url, "runs/job")
    other.release(5)
    other.resumer("resume", "runs/job", "--local", "--set", "retries=0")
    assert other.status("runs/job")["exact"] is True
    expected = toy.reference({"length": 16}, 1)
    assert [toy.outcome(other.run.path)[part] for part in ("final", "metrics")] == [
        expected["final"],
        expected["metrics"],
    ]
    assert json.loads(other.resumer("status", url, "--json").stdout)["step"] == 12

    away.rename(project.folder)
    before = contents.places(Bucket(url))
    assert "has taken this run over" in project.submit().stdout
    assert contents.places(Bucket(url)) == before
    assert "has taken this run over" in project.status()["warnings"][0]
    assert "mirror of another run" in project.submit("--fresh", status=2).stderr
    written = (path for path in tmp_path.rglob("*") if path.is_file())
    assert not any(b"not-for-any-record" in path.read_bytes() for path in written)


def test_a_proof_that_is_written_after_the_upload_is_sent_too(project, tmp_path):
    project.job({"length": 4}, procs_per_node=1).submit()
    url = str(tmp_path / "mirror")
    sender = Sender(replace(load_recorded(project.run.job_file), mirror=url), project.run)
    assert sender.send()
    (project.run.attempt(1).path / "proof-00000.json").write_text('{"late": "1"}')
    assert sender.send()
    places = contents.places(Bucket(url))
    assert sender.send() and contents.places(Bucket(url)) == places
    other = Project(tmp_path / "other")
    other.resumer("pull", url, "runs/job")
    assert (other.run.attempt(1).path / "proof-00000.json").read_text() == '{"late": "1"}'


@pytest.mark.long
def test_each_node_sends_the_files_of_its_ranks(project, tmp_path):
    spy = """
import os, sys
def note(event, arguments):
    if event == "open" and ".mirroring-" in str(arguments[0]) and str(arguments[0]).endswith(".safetensors"):
        name = f"{os.environ.get('RESUMER_NODE')} {str(arguments[0])[-17:-12]}"
        os.close(os.open(os.path.join(os.environ["SEEN"], name), os.O_CREAT))
sys.addaudithook(note)
"""
    (tmp_path / "seen").mkdir()
    (tmp_path / "sitecustomize.py").write_text(spy)
    project.env = {"SEEN": str(tmp_path / "seen"), "PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    project.job({"save": [2], "hold": [4], "length": 16}, mirror=str(tmp_path / "mirror"), nodes=2)
    project.start()
    project.wait_for(lambda: project.run.mirrored().step == 2, "the upload")
    assert sorted(os.listdir(tmp_path / "seen")) == ["0 00000", "1 00001"]
    assert main(["pull", str(tmp_path / "mirror"), str(tmp_path / "pulled")]) == 0
    assert torch.equal(
        *(resumer.load(each)["model"]["last.bias"] for each in (tmp_path / "pulled", project.run.path))
    )


@pytest.mark.long
@pytest.mark.both_labs
def test_a_run_that_is_preempted_on_one_lab_is_finished_on_the_other(lab, current_lab, tmp_path):
    """The labs have no network in common, so the server moves from one to the other with its data."""
    first = s3.Server(tmp_path / "s3", [lab.prefix[0], "root"])
    try:
        lab.env |= first.env
        lab.job({"hold": [5]}, mirror="s3://bucket/run").submit()
        lab.holding(5)
        preempt(lab, seconds=600)
        lab.wait_for(lambda: lab.run.attempt(1).record().ended, "the stop")
        lab.resumer("pause", "job.yaml")
        assert (lab.reasons(), lab.status()["mirror"]["step"]) == (["preempted"], 5)
    finally:
        first.stop()
    lab.folder.rename(tmp_path / "gone")
    lab.folder.mkdir()
    second = s3.Server(tmp_path / "s3", [*current_lab.prefix[:-1], "root"])
    try:
        current_lab.env |= {**second.env, "SSL_CERT_FILE": certifi.where()}
        current_lab.resumer("pull", "s3://bucket/run", "runs/job")
        current_lab.release(5)
        current_lab.resumer("resume", "runs/job", "--wait", "--set", f"workdir={current_lab.folder}")
    finally:
        second.stop()
    assert current_lab.status("runs/job")["exact"] is True
    ours, expected = toy.outcome(current_lab.run.path), toy.reference()
    assert (ours["final"], ours["metrics"]) == (expected["final"], expected["metrics"])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A run with checkpoints of steps 2 to 12."""
    toy.finish(
        folder := tmp_path_factory.mktemp("saved") / "run",
        1,
        length=16,
        start={"every": "2 steps", "keep": 9},
    )
    return folder


def growing(saved, folder):
    """A copy of that run, which gains its checkpoints one by one."""
    shutil.copytree(saved, folder, ignore=shutil.ignore_patterns("step-*"))
    for each in reversed(check.candidates(saved / "checkpoints")):
        shutil.copytree(each.path, copy := folder / "checkpoints" / each.path.name)
        manifests.write(copy, dataclasses.replace(each.manifest(), keep=1))
        yield each.step


def assert_whole_and_tidy(url, steps, tidy=True):
    bucket = Bucket(url)
    with pull.borrowed(url, with_tensors=True, all_steps=True) as run:
        found = check.candidates(run.checkpoints)
        for each in found:
            check.check_bytes(each, each.manifest().files)
    files = (contents.read_commit(bucket, place).files for place in contents.places(bucket))
    used = {name for each in files for names in each.values() for name in names}
    assert not tidy or ([each.step for each in found], set(bucket.names("chunks")) - {"mine"}) == (
        steps,
        used,
    )


def test_retention_applies_and_no_outage_tears_a_checkpoint(saved, url, tmp_path, monkeypatch):
    """The storage fails at each call in turn."""
    job, run = Job(mirror=url, checkpoint=Checkpointing(keep=1, keep_every=8)), RunDir(tmp_path / "run")
    Bucket(url).put("chunks/mine", b"not resumer's")
    left = [0]

    def failing(call):
        def guarded(*arguments):
            left[0] -= 1
            if left[0] < 0:
                raise Unreachable("it is down.")
            return call(*arguments)

        return guarded

    for step in growing(saved, run.path):
        for allowed in itertools.count():
            with monkeypatch.context() as patch:
                for name in ("put", "create", "delete"):
                    patch.setattr(Bucket, name, failing(getattr(Bucket, name)))
                left[0] = 2 if allowed else 0
                if sender.Sender(job, run).send():
                    break
            assert "it is down" in run.mirrored().error
            if step > 2:
                assert_whole_and_tidy(url, None, tidy=False)
        assert (run.mirrored().step, run.mirrored().error) == (step, None)
    assert_whole_and_tidy(url, [12, 8])
    assert Bucket(url).get("chunks/mine") == b"not resumer's"


def test_a_damaged_chunk_is_found_and_nothing_is_left(saved, tmp_path, capsys):
    run, home = RunDir(tmp_path / "run"), tmp_path / "mirror"
    list(growing(saved, run.path))
    assert sender.Sender(Job(mirror=str(home)), run).send()
    largest = max((home / "chunks").iterdir(), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[::-1])
    assert main(["pull", str(home), str(tmp_path / "new")]) == Damaged.exit_status
    assert "is damaged in" in capsys.readouterr().err
    assert sorted(os.listdir(tmp_path)) == ["mirror", "run"]


def test_credentials_come_from_a_profile_or_the_job_and_a_wrong_one_is_a_plain_error(
    server, tmp_path, monkeypatch
):
    lines = (f"{name.lower()} = {value}" for name, value in server.env.items())
    (tmp_path / "credentials").write_text("\n".join(["[lab]", *lines]))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    assert Bucket("s3://bucket/profile", {"AWS_PROFILE": "lab"}).names("chunks") == []
    assert Bucket("s3://bucket/profile", server.env).names("chunks") == []
    with pytest.raises(Unreachable, match="cannot be used"):
        Bucket("s3://bucket/profile", {**server.env, "AWS_SECRET_ACCESS_KEY": "another"}).names("chunks")
