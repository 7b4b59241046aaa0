"""Job files as people bring them from sbatch scripts, and what a run's name means."""

import shutil
from pathlib import Path

import pytest

from resumer.cli.main import main
from resumer.control.find import find_runs
from resumer.control.fork import moved
from resumer.errors import InputError
from resumer.job import placeholders
from resumer.job.load import load
from resumer.job.render import render
from resumer.rundir import registry
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Submission


@pytest.fixture
def file_of(tmp_path):
    def file_of(text):
        (tmp_path / "train.py").touch()
        (tmp_path / "job.yaml").write_text(f"script: train.py\n{text}")
        return load(tmp_path / "job.yaml")

    return file_of


def test_all_refused_options_are_named_at_once(file_of):
    text = "srun: {unbuffered: true, gpu-bind: closest}\n"
    text += "slurm: {requeue: expedite, ntasks: 8, output: a, gpu-bind: single:1}"
    with pytest.raises(InputError) as raised:
        file_of(text)
    named = {line.split(": ")[1] for line in str(raised.value).splitlines()}
    in_slurm = {f"slurm.{name}" for name in ("requeue", "ntasks", "output", "gpu-bind")}
    assert named == {"srun.unbuffered", "srun.gpu-bind", *in_slurm}
    assert file_of("srun: {unbuffered: false, gpu-bind: none}").warnings == ()


def test_gpus_per_task_cannot_multiply_unnoticed(file_of):
    with pytest.raises(InputError, match="8 ranks ask for 64 GPUs"):
        file_of("procs_per_node: 8\nslurm: {gpus-per-task: 8}")


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("procs_per_node: 4\nslurm: {gpus-per-task: 4}", "4 ranks ask for 16 GPUs"),
        ("slurm: {exclusive: true}", "trains on their CPUs"),
        ("slurm: {exclusive: true}\ngpus_per_node: 0", None),
        ("slurm: {exclusive: true, gres: 'gpu:1'}", None),
        ("args: --data $SLURM_TMPDIR/a", "write <env.SLURM_TMPDIR>"),
        ("args: ['out=${paths.root}', 'a=${oc.env:HOME}', 'b=${lr}']", None),
        ("env: {A: $(hostname)}", "stays text"),
        ("args: --output_dir out\nsweep: {grid: {--lr: [1, 2]}}", "share --output_dir out"),
        ("args: trainer.save_dir=a\nsweep: {grid: {lr=: [1, 2]}}", "share trainer.save_dir a"),
        ("args: --out <run_dir>/a --data d --dropout 0.1\nsweep: {grid: {--lr: [1, 2]}}", None),
        ("sweep: {grid: {--out: [a, b]}}", None),
    ],
)
def test_what_is_most_likely_not_meant_gets_one_warning(file_of, text, warning):
    assert [warning in each for each in file_of(text).warnings] == [True] * bool(warning)


@pytest.mark.parametrize(
    "word",
    [
        "wandb.api_key={}",
        "hf_token={}",
        "+logger.wandb.key={}",
        "--hub.token={}",
        '{{"api_key": "{}"}}',
        "a=1,password={}",
    ],
)
def test_a_secret_in_any_form_of_argument_is_not_recorded(file_of, word):
    job = file_of(f"args: ['{word.format('s3cr3t-value')}', pad_token=endoftext, sort_key=length]").job
    assert "s3cr3t" not in render(job) and "s3cr3t-value" in job.env.values()
    assert job.args[1:] == ("pad_token=endoftext", "sort_key=length")


def test_a_variable_that_only_names_a_secret_is_recorded(file_of):
    assert "$MY_TOKEN" in render(file_of("env: {HF_TOKEN: $MY_TOKEN}").job)


def test_variables_are_expanded_as_in_a_shell():
    assert (
        placeholders.expand_variables("$A:${A}b $$A ${B:-c}${E:-d} 5$ $1", {"A": "a", "E": ""})
        == "a:ab $A cd 5$ $1"
    )
    with pytest.raises(placeholders.UnsetVariable, match="B"):
        placeholders.expand_variables("$B", {})


def test_the_dry_run_shows_srun_and_a_backslash(file_of, capsys):
    assert main(["submit", str(file_of("args: ['a\\b']\nsrun: {mpi: none}").path), "--dry-run"]) == 0
    said = capsys.readouterr().out
    assert r'args: ["a\\b"]' in said and "srun --nodes=1" in said and "--mpi=none" in said


def test_every_spelling_of_a_path_into_the_parent_moves_to_the_fork(tmp_path):
    (old := tmp_path / "runs/lr=1,a=2").mkdir(parents=True)
    (tmp_path / "link").symlink_to("runs")
    for spelling in ("runs/lr=1,a=2", "./runs/lr=1,a=2", "link/lr=1,a=2", old):
        for form in ("{}", "{}/out", "--out={}/out", "[{0}/a,{0}/b]"):
            assert moved(form.format(spelling), tmp_path, old, Path("/new")) == form.format("/new")
    assert moved("runs/lr=1,a=22/out", tmp_path, old, Path("/new")) == "runs/lr=1,a=22/out"


def submitted(project, name, folder="runs"):
    run = RunDir(project / folder / name)
    run.create(name)
    run.write_submission(Submission("s", "t", "local", 0, job_file=str(project / "job.yaml")))
    registry.add(run)
    return run


@pytest.mark.parametrize("folder", ["runs", "elsewhere"])
def test_a_name_means_the_run_here_and_is_refused_if_ambiguous(tmp_path, monkeypatch, folder):
    ours = [submitted(tmp_path / "a", f"sweep/lr={number}", folder) for number in (1, 2)]
    submitted(tmp_path / "b", "sweep/lr=1", folder)
    RunDir(ours[0].path.with_name("lr=1.old-20260101-101010")).create("sweep/lr=1")
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    monkeypatch.chdir(tmp_path / "a")
    assert find_runs("sweep") == ours == find_runs(f"./{folder}/sweep")
    monkeypatch.chdir(tmp_path / "copy")
    assert find_runs("sweep/lr=2") == [RunDir(tmp_path / "copy" / folder / "sweep/lr=2")]
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="2 runs are named sweep"):
        find_runs("sweep")
