"""Secret files stay out of a mirror, and modes are kept."""

import shutil
import tempfile
from pathlib import Path

import pytest

from resumer.control import mirror
from resumer.job.load import load_recorded
from resumer.mirror import store
from tests.mirror.conftest import Site

SECRET = {
    "credentials.json": '{"a": "MADE-UP"}',
    "secrets/tracker.yaml": "a: MADE-UP",
    "account.json": '{"private_key": "MADE-UP"}',
    "conf/tracker.yaml": "wandb:\n  api_key: MADE-UP",
    "conf/hub.toml": 'hf_token = "MADE-UP"',
    "conf/database.ini": "url = postgres://me:MADE-UP@localhost/runs",
    "other-job.yaml": "args:\n- --hf_token\n- MADE-UP",
    "setup.sh": "export MY_KEY=MADE-UP",
    ".wandb": "MADE-UP-0123456789abcdef0123456789",
    "guarded.yaml": "a: MADE-UP",
    "keys.py": 'API_KEY = "MADE-UP"',
}
HARMLESS = {
    ".project-root": "# This file marks the root of the project.",
    "special_tokens_map.json": '{"pad_token": "<|padding|>", "token": "<|endoftext|>"}',
    "vocab.json": '{"password": 123456, "secret": 654321}',
    "conf/train.yaml": "api_key: ${oc.env:API_KEY}\npassword: null\nsort_key: length\nSORT_KEY: length",
    "run.sh": "python train.py --hf_token $HF_TOKEN",
    "model.py": "login(api_key=args.api_key)",
    "guarded.py": "",
}


def mode(path):
    return path.stat().st_mode & 0o777


def test_secret_files_are_withheld_and_pull_asks_for_them(site, capsys):
    guarded = dict.fromkeys(["guarded.yaml", "keys.py", "guarded.py"], 0o600)
    run = site.submit({**SECRET, **HARMLESS, ".env": "A=MADE-UP", "data.bin": ""}, guarded)
    assert {str(path.relative_to(run.code)) for path in store.withheld(run)} == set(SECRET)
    assert "credentials.json" in mirror.secrets_left_out(load_recorded(run.job_file))[0]
    site.save(run, 10)
    assert not any(b"MADE-UP" in path.read_bytes() for path in site.mirror.glob("*/*"))

    shutil.rmtree(site.project)
    pulled, project = site.pull("pulled"), site.folder / "pulled-project"
    keys, _, data = capsys.readouterr().out.partition("holds no data")
    asked = {line.strip() for line in keys.splitlines() if line.startswith("  ")}
    assert asked == {str(project / name) for name in (*SECRET, ".env")}
    assert str(project / "data.bin") in data
    (project / "credentials.json").write_text("supplied")
    assert (pulled.code / "credentials.json").read_text() == "supplied"
    assert {name: (pulled.code / name).read_text() for name in HARMLESS} == HARMLESS


def test_where_all_files_are_private_they_are_sent_and_come_back_so(site):
    modes = {"train.py": 0o600, "conf/a.yaml": 0o600, "conf": 0o700, "run.sh": 0o700}
    site.save(site.submit({"conf/a.yaml": "a: 1", "run.sh": ""}, modes), 10)
    code = site.pull("pulled").code
    assert {name: mode(code / name) for name in modes} == modes
    assert not (code / "conf/a.yaml").is_symlink()


@pytest.mark.parametrize(
    ("closed", "closed_mode", "expected"),
    [
        ("project", 0o755, 0o755),
        ("project", 0o750, 0o750),
        ("project/runs", 0o700, 0o700),
        ("project/runs/job", 0o700, 0o700),
        ("project/runs/job/code/train.py", 0o600, 0o700),
    ],
)
def test_a_mirror_and_a_pulled_run_admit_only_who_can_read_the_run(closed, closed_mode, expected):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # pytest's own folders are private.
        site = Site(Path(folder))
        site.folder.chmod(0o755)
        run = site.submit()
        (site.folder / closed).chmod(closed_mode)
        site.save(run, 10)
        assert {mode(path) for path in (*site.mirror.iterdir(), site.pull("pulled").path)} == {expected}
