import codecs
import contextlib
import json
import math
import subprocess

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from resumer.cli.main import main
from resumer.errors import InputError
from resumer.job.load import load, load_recorded
from resumer.job.render import render, schema
from resumer.job.spec import KEYS
from resumer.job.values import Every, Nodes
from tests.support.project import ROOT

CLEAN = """\
name: gpt
script: train.py
args: [--lr, 1e-4, 010, no, ~, 1_000, 12:30, é]
nodes: 2
procs_per_node: 4
memory: 64G
time: 4:00:00
env: {A: 010, B: off, C: }
checkpoint:
  every: 500 steps
preemption:
  signal: USR1
slurm: {mail-type: END}
"""


@pytest.fixture
def read(tmp_path):
    def read(text, *overrides):
        (path := tmp_path / "job.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load(path, overrides)

    return read


def test_values_mean_what_the_user_meant(read, tmp_path):
    job = read(CLEAN).job
    assert job.args == ("--lr", "1e-4", "010", "no", "~", "1_000", "12:30", "é")
    assert job.env == {"A": "010", "B": "off", "C": ""}
    assert (job.time, job.memory, job.world_size) == (4 * 3600, 64 * 2**30, 8)
    assert (job.checkpoint.every, job.nodes) == (Every(steps=500), Nodes(2, 2))
    assert (job.script, job.run_dir) == (tmp_path / "train.py", tmp_path / "runs/gpt")


def test_only_script_is_required(read):
    job = read("script: t.py\ngpus_per_node: 4").job
    assert (job.name, job.procs_per_node, job.retries, job.checkpoint.every) == (
        "job",
        4,
        3,
        Every(),
    )


@pytest.mark.parametrize(
    "variant",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        *(CLEAN.encode(encoding) for encoding in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        f"---\n{CLEAN}...\n---\n",
        CLEAN.replace("procs_per_node", "Procs-Per-Node").replace("mail-type", "--mail_type"),
        CLEAN.replace("64G", "64 gb").replace("USR1", "sigusr1").replace("500 steps", "500 STEPS"),
        CLEAN.replace("4:00:00", "4H").replace("nodes: 2", "nodes: '2.0'"),
        CLEAN.replace("nodes: 2", "x-base: &base {nodes: 2, memory: 1G}\n<<: *base"),
        CLEAN.replace("checkpoint:\n  every", "checkpoint.every"),
    ],
)
def test_files_as_people_save_them_give_the_clean_result(read, variant):
    assert read(variant).job == read(CLEAN).job


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 5400),
        ("10:30", 630),
        ("1-12", 129600),
        ("1-0:30", 88200),
        ("1h30m", 5400),
        ("1.5 hours", 5400),
        ("0", math.inf),
    ],
)
def test_time_has_slurms_spellings_and_units(read, text, seconds):
    assert read(f"script: t.py\ntime: {text}").job.time == seconds


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("node: 2", "job.yaml:2: node: unknown key. Did you mean nodes?"),
        ("partition: low", "Did you mean slurm.partition?"),
        ("keep: 1", "Did you mean checkpoint.keep?"),
        (
            "checkpoint:\n  evry: 1m",
            "job.yaml:3: checkpoint.evry: unknown key. Did you mean checkpoint.every?",
        ),
        (
            "checkpoint: {every: 500}",
            "checkpoint.every: found '500', but expected a duration such as 10m, a count",
        ),
        ("nodes: 0", "job.yaml:2: nodes: found '0'"),
        ("memory: 64", "expected a size with its unit"),
        ("script: other.py", "job.yaml:2: script: is already set at"),
        ("procs_per_node: 1\nprocs-per-node: 2", "job.yaml:3: procs_per_node: is already set"),
        ("module: a.b", "Keep one of them"),
        (
            "time: 2m\npreemption: {warning: 2m}",
            "job.yaml:3: preemption.warning: 2m is not shorter than the time limit",
        ),
        ("nodes: 1-3", "Set logical_ranks"),
        ("nodes: 3\nlogical_ranks: 2", "must be at least the number of processes"),
        ("slurm: {time: 5}", "Use the key time"),
        ("env: {A B: 1}", "is not a variable's name"),
        ("env: [A=1]", "expected `key: value` pairs"),
        ("args: [[1]]", "expected one value"),
        ("name: ../up", "cannot name a folder"),
        ("run_dir: .", "would hold the job's own folder"),
        ("checkpoint:\n\tkeep: 1", "Indent with spaces"),
        ("nodes:\xa02\ntime: 1h", "no-break spaces"),
        ("```", "Remove the lines with"),
        ("name: !!python/object/apply:os.getcwd []", "means nothing here"),
        ("---\nscript: b.py", "a second document"),
        ("args: " + "[" * 5000, "nested more than 20 deep"),
        ("# " + "x" * 300_000, "larger than 256 KiB"),
        ("x-a: &a [*a]", "aliases expand"),
        (
            "x-0: &0 [1]\n" + "".join(f"x-{n + 1}: &{n + 1} [{f'*{n},' * 9}]\n" for n in range(12)),
            "aliases expand",
        ),
        ("sweep: {grid: {lr: [1]}}", "expected an option such as --lr"),
    ],
)
def test_a_wrong_file_gets_its_line_and_a_fix_and_nothing_is_submitted(tmp_path, capsys, line, message):
    (tmp_path / "t.py").touch()
    (tmp_path / "job.yaml").write_text(f"script: t.py\n{line}\n")
    assert main(["submit", str(tmp_path / "job.yaml"), "--local"]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


def test_a_missing_script_gets_a_suggestion(tmp_path, capsys):
    (tmp_path / "train.py").touch()
    (tmp_path / "job.yaml").write_text("script: trian.py")
    assert main(["submit", str(tmp_path / "job.yaml"), "--local"]) == 2
    assert "Did you mean train.py?" in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


def test_a_one_byte_encoding_is_named_and_not_guessed(read):
    with pytest.raises(InputError, match=r"job\.yaml:3: the text is not UTF-8"):
        read(CLEAN.encode("cp1252"))


def test_the_default_warning_shrinks_to_fit_a_short_limit(read):
    file = read("script: t.py\ntime: 2m")
    assert file.job.preemption.warning == 30
    assert "preemption.warning" in file.notes[0]


def test_set_takes_dotted_keys(read):
    job = read(
        CLEAN, "slurm.partition=low", "env.X=[a=b", "args=[1, 2]", "memory=", "checkpoint={keep: 1}"
    ).job
    assert job.slurm == {"mail-type": "END", "partition": "low"}
    assert (job.env["X"], job.args, job.memory, job.checkpoint.keep) == ("[a=b", ("1", "2"), None, 1)
    with pytest.raises(InputError, match="--set nodes: nodes: found 'x'"):
        read(CLEAN, "nodes=x")


def test_site_and_user_defaults_and_where_each_value_came_from(read, own_home, tmp_path, capsys):
    (own_home / "site.yaml").write_text((ROOT / "templates/config.yaml").read_text())
    (user := own_home / "config/resumer/config.yaml").parent.mkdir(parents=True)
    user.write_text("defaults: {retries: 7}\nprofiles:\n  urgent: {slurm: {account: mine}}\n")
    assert read("script: t.py").job.slurm == {"partition": "low"}
    assert read("script: t.py\nprofile: urgent").job.slurm == {"partition": "high", "account": "mine"}
    (tmp_path / "t.py").touch()
    assert main(["submit", str(tmp_path / "job.yaml"), "--dry-run", "--set", "nodes=2"]) == 0
    origins = {
        line.split("#")[0].strip(): line.partition("# ")[2] for line in capsys.readouterr().out.splitlines()
    }
    assert origins["partition: high"].startswith(f"{own_home}/site.yaml:")
    assert (origins["account: mine"], origins["nodes: 2"], origins["keep: 3"]) == (
        f"{user}:3",
        "--set nodes",
        "default",
    )
    with pytest.raises(InputError, match="Found: preemptible, urgent, container"):
        read("script: t.py\nprofile: nope")


def test_a_sweep_has_one_run_per_point_named_by_its_values(read):
    file = read("script: t.py\nargs: [-v]\nsweep:\n  grid: {--lr: [1e-3, 010], env.D: [a/b]}\n  parallel: 1")
    assert [(m.args, m.env) for m in file.members] == [
        (("-v", "--lr", lr), {"D": "a/b"}) for lr in ("1e-3", "010")
    ]
    assert file.parallel == 1 and all(member.run_dir.parent == file.job.run_dir for member in file.members)
    assert (
        read("script: t.py\nsweep: {list: [{env.D: a/b, --lr: 010}]}").members[0].run_dir
        == file.members[1].run_dir
    )


def test_a_members_folder_fits_in_a_hydra_override_and_an_existing_one_is_kept(read):
    sweep = "script: t.py\nsweep: {list: [{lr=: 0.1, env.D: a}]}\nargs: "
    plain, override = (read(sweep + args).members[0].run_dir for args in ("--out <run_dir>", "out=<run_dir>"))
    assert (plain.name, override.name) == ("D=a,lr=0.1", "D-a_lr-0.1")
    plain.mkdir(parents=True)
    (plain / "run.json").touch()
    assert read(sweep + "out=<run_dir>").members[0].run_dir == plain


TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"))


@given(args=st.lists(TEXT, max_size=4), value=TEXT)
def test_any_text_survives_the_record_and_the_batch_script(tmp_path_factory, args, value):
    from resumer.rundir.layout import RunDir
    from resumer.schedulers.slurm.batch import Batch

    path = tmp_path_factory.mktemp("job") / "job.yaml"
    path.write_text(
        yaml.safe_dump(
            {"script": "t.py", "args": args, "env": {"V": value}, "slurm": {"comment": f"c{value}"}}
        )
    )
    job = load(path).job
    assert (job.args, job.env["V"]) == (tuple(args), value)
    path.write_text(render(job))
    assert load_recorded(path) == job
    script = Batch(job, [RunDir(path.parent / f"r{value}".replace("/", ""))], "ticket").script()
    shown = subprocess.run(
        ["bash", "-c", f'exec() {{ printf %s "$5"; }}\n{script}'], capture_output=True, check=True
    )
    assert shown.stdout.partition(b"ticket\n")[2] == f"{path.parent}/{f'r{value}'.replace('/', '')}".encode()


@given(
    st.lists(
        st.tuples(
            st.integers(0, len(CLEAN)),
            st.integers(0, 5),
            st.binary(max_size=3)
            | st.sampled_from([b"[", b"&a ", b"*a", b"? ", b"\n  ", b"<<: ", b"!", b"- "]),
        ),
        min_size=1,
        max_size=3,
    )
)
def test_a_damaged_file_is_read_or_refused_and_never_crashes(tmp_path_factory, edits):
    data = bytearray(CLEAN.encode())
    for at, length, new in edits:
        data[at : at + length] = new
    (path := tmp_path_factory.mktemp("job") / "job.yaml").write_bytes(data)
    with contextlib.suppress(InputError):
        job = load(path).job
        path.write_text(render(job))
        assert load_recorded(path).args == job.args


@pytest.mark.parametrize(
    "path", [*(ROOT / "jobs").glob("*.yaml"), ROOT / "templates/job.yaml"], ids=lambda path: path.name
)
def test_the_examples_load_and_fit_the_schema(path):
    assert load(path).job.script.is_file()
    jsonschema.validate(yaml.safe_load(path.read_text()), json.loads(json.dumps(schema())))


def test_the_schema_rejects_an_unknown_key():
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"script": "t.py", "checkpoint": {"evry": "1m"}}, schema())


def test_every_key_is_in_the_manual():
    manual = (ROOT / "docs/job-file.md").read_text()
    assert [name for name, key in KEYS.items() if key.shape != "section" and f"`{name}`" not in manual] == []
