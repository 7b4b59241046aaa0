"""The snapshot, the lock, and run directories that cannot be trusted."""

import fcntl
import json
import os
import re
import subprocess
import sys

import pytest

from resumer.cli.main import main
from resumer.errors import InputError
from resumer.job.load import load
from resumer.rundir import code_snapshot, presence
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Attempt, Progress, Saved, Submission


def take(folder, files, *overrides):
    for name, text in {
        "job.yaml": "script: train.py\nenv: {API_KEY: hunter2hunter2}",
        "train.py": "",
        **files,
    }.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    job = load(folder / "job.yaml", overrides).job
    (run := RunDir(job.run_dir)).create("job")
    code_snapshot.take(job, run, ["hunter2hunter2"])
    paths = [os.path.join(top, name) for top, folders, names in os.walk(run.code) for name in folders + names]
    return {os.path.relpath(path, run.code): "link" if os.path.islink(path) else "copy" for path in paths}


def test_the_snapshot_copies_code_links_data_and_leaves_out_the_rest(tmp_path):
    names = [
        "pkg/model.py",
        "pkg/table.npy",
        "conf/a.yaml",
        "data/a.txt",
        "scratch/x.py",
        "skip.py",
        "keep_skip.py",
    ]
    names += [
        ".env",
        ".git/HEAD",
        "venv/pyvenv.cfg",
        "venv/x.py",
        "runs/other/run.json",
        "runs/other/code/x.py",
    ]
    files = {
        **dict.fromkeys(names, ""),
        ".gitignore": "scratch/\n*skip.py\n!keep_*",
        "big.json": " " * 2_000_000,
    }
    assert take(tmp_path, files) == {
        **dict.fromkeys(["train.py", "pkg", "pkg/model.py", "conf", "conf/a.yaml", "keep_skip.py"], "copy"),
        **dict.fromkeys(["pkg/table.npy", "data", "scratch", "skip.py", "big.json", "job.yaml"], "link"),
        ".gitignore": "copy",
        ".env": "link",
    }


def test_dotfiles_are_copied_unless_they_hold_keys_and_a_folder_of_outputs_stays_a_link(tmp_path):
    names = [".project-root", "pkg/a.py", "pkg/.here", "logs/.gitkeep", ".hf_token", ".env.local", ".mine"]
    files = {
        **dict.fromkeys(names, ""),
        ".gitignore": ".mine",
        ".tool": "hunter2hunter2",
        ".git": "gitdir: x",
    }
    assert take(tmp_path, files) == {
        **dict.fromkeys(["train.py", ".project-root", ".gitignore", "pkg", "pkg/a.py", "pkg/.here"], "copy"),
        **dict.fromkeys(["logs", ".hf_token", ".env.local", ".mine", ".tool", "job.yaml"], "link"),
    }


def test_the_snapshot_keeps_the_modes_of_folders_and_files(tmp_path):
    (tmp_path / "pkg").mkdir(mode=0o700)
    (tmp_path / "train.py").touch(mode=0o600)
    script = "import torch\nopt = torch.optim.SGD([])\nfor step in range(3):\n    loss.backward()\n    opt.step()\n"
    take(tmp_path, {"train.py": script, "pkg/a.py": ""}, "port=true")
    code = tmp_path / "runs/job/code"
    assert (code / "train.py").read_text() == script
    assert [(code / name).stat().st_mode & 0o777 for name in ("pkg", "train.py")] == [0o700, 0o600]


def test_an_ignored_script_is_copied_all_the_same(tmp_path):
    found = take(tmp_path, {".gitignore": "try/", "try/a.py": "", "try/b.py": ""}, "script=try/a.py")
    assert found["try/a.py"] == found["try/b.py"] == "copy"


def test_the_size_limit_names_the_largest_part(tmp_path):
    with pytest.raises(InputError, match=r"more than 1M.*largest parts are: vendor"):
        take(tmp_path, {"vendor/x.py": "#" * 2_000_000}, "code.max_size=1M")


def test_the_lock_needs_no_flock_and_outlives_no_holder(tmp_path, monkeypatch):
    monkeypatch.delattr(fcntl, "flock")
    monkeypatch.setattr(presence, "START_WAIT_SECONDS", 0.2)
    code = (
        "import os, pathlib\nfrom resumer.rundir import presence\nwith "
        f"presence.lock_for_start(pathlib.Path({str(tmp_path)!r}, 'r')): os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    os.utime(tmp_path / ".r.lock", (0, 0))
    with presence.lock_for_start(tmp_path / "r"):
        waiter = subprocess.run(
            [sys.executable, "-c", code.replace("with", "presence.START_WAIT_SECONDS = 0.2\nwith")],
            capture_output=True,
        )
    assert b"another process is starting" in waiter.stderr


@pytest.fixture
def run(tmp_path):
    (run := RunDir(tmp_path / "run")).create("na\x1b[2Jme")
    run.write_submission(Submission("s", "t", "local", 1.0))
    attempt = run.new_attempt()
    attempt.write_record(
        Attempt(1, "s", 1.0, 2.0, 1, ended=9.0, end_step=5, reason="completed", action="complete")
    )
    attempt.write_progress(Progress(0, 5, 1, 8.0, 3.0, values={"loss": float("nan")}))
    return run


def test_a_name_cannot_move_the_cursor_and_json_has_no_nan(run, capsys):
    assert main(["status", str(run.path)]) == 0
    assert capsys.readouterr().out.startswith("na\\x1b[2Jme: completed")
    main(["status", str(run.path), "--json"])
    assert json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["values"] == {"loss": None}


@pytest.mark.parametrize("name", ["attempts/001/rank-00000.log", "attempts/001/attempt.json", "attempts"])
def test_no_link_is_followed_out_of_the_run(run, tmp_path, capsys, name):
    (tmp_path / "private").write_text("not yours")
    if (path := run.path / name).exists():
        path.rename(tmp_path / "moved")
    path.symlink_to(tmp_path / ("moved" if name == "attempts" else "private"))
    assert main(["logs", str(run.path)]) == 1
    assert "not yours" not in str(output := capsys.readouterr()) and "is a link" in output.err


@pytest.mark.parametrize("content", ["", "[]", '{"number": "1"}', "[" * 100_000, None])
def test_a_damaged_record_is_an_error_with_its_path(run, capsys, content):
    (path := run.path / "attempts/001/attempt.json").unlink()
    os.mkfifo(path) if content is None else path.write_text(content)
    assert main(["status", str(run.path)]) == 1
    assert str(path) in capsys.readouterr().err


def test_a_newer_format_is_refused(run, capsys):
    (run.path / "run.json").write_text(
        (run.path / "run.json").read_text().replace('"format": 2', '"format": 3')
    )
    assert main(["status", str(run.path)]) == 1
    assert "Upgrade" in capsys.readouterr().err


@pytest.mark.parametrize("number", ["1e308", "-1e308", "NaN", "Infinity", "1" + "0" * 400, "1e-320", "0"])
def test_absurd_numbers_in_one_run_never_abort_the_commands(run, capsys, number):
    run.write_saved(Saved(5, 9.0, 1, 1.0, 10))
    run.attempt(1).add_event("blocked", step=5, seconds=1.0)
    for path in [*run.path.rglob("*.json"), *run.path.rglob("*.jsonl")]:
        original = path.read_text()
        for match in re.finditer(r'(?<=": )[0-9.]+', original):
            path.write_text(original[: match.start()] + number + original[match.end() :])
            assert main(["metrics", str(run.path.parent)]) == 0
            assert main(["status", str(run.path)]) in (0, 1)
            assert "resumer_unreadable_runs" in capsys.readouterr().out
        path.write_text(original)
