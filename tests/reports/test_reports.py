"""report, metrics and status, on a real run with known faults."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from resumer.cli.main import main
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Attempt, Mirrored, Progress, Saved, Submission
from tests.support.project import ROOT, Project

NAME = '<img src=x onerror="alert(1)"> \\ & é'
PACE = 0.4

pytestmark = pytest.mark.xdist_group("reports")


def tool(name):
    if not shutil.which(name):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return name


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Stopped at step 3. Saved at step 5 and killed in step 9, so nearly four steps are done twice."""
    project = Project(tmp_path_factory.mktemp("faults"))
    project.env = {"XDG_STATE_HOME": str(project.folder / ".state")}
    project.job(
        {"stop": [3], "save": [5], "kill": [9], "pace": PACE, "length": 16},
        name=NAME,
        run_dir="runs/job",
        procs_per_node=1,
    )
    project.submit()
    return project.run


def report(run, capsys):
    assert main(["report", str(run.path), "--json"]) == 0
    return json.loads(capsys.readouterr().out)[0]


def test_the_parts_add_up_to_the_wall_time_and_show_the_known_faults(run, capsys):
    found, first, last = report(run, capsys), run.attempt(1).record(), run.last_record()
    seconds = found["seconds"]
    assert sum(seconds.values()) == pytest.approx(last.ended - first.queued) == found["wall_seconds"]
    assert seconds["training"] >= 12 * PACE and seconds["redone"] >= 4 * PACE
    assert [each["attempt"] for each in found["segments"] if each["kind"] == "redone"] == [2]
    assert sum(each["kind"] == "saving" for each in found["segments"]) == 3
    assert [each["reason"] for each in found["interruptions"]] == ["preempted", "crashed"]
    assert set(found["hours_lost"]) == {"first start", "preempted", "crashed", "saving"}
    assert found["failures_by_node"] == {"local-0": 1}


def test_each_second_is_charged_to_its_cause(tmp_path, capsys):
    (run := RunDir(tmp_path)).create("made up")
    run.write_submission(Submission("b", "t", "local", 500))
    run.write_saved(Saved(30, 700, 2, 1, 1))
    for record, progress, saves in (
        (
            Attempt(1, "a", 0, 100, 2, gpus=36, ended=300, end_step=17, reason="hung", action="fail"),
            Progress(0, 17, 2, 290, 120),
            {10: 210},
        ),
        (
            Attempt(
                2, "b", 500, 550, 2, gpus=36, ended=700, end_step=30, reason="completed", action="complete"
            ),
            Progress(10, 30, 2, 700, 580),
            {30: 700},
        ),
    ):
        (attempt := run.new_attempt()).write_record(record)
        attempt.write_progress(progress)
        for step, time in saves.items():
            attempt.add_event("blocked", step=step, time=time, seconds=10)
    found = report(run, capsys)
    assert found["seconds"] == {
        "queued": 150,
        "starting": 50,
        "training": 190,
        "saving": 20,
        "redone": 90,
        "stopping": 0,
        "paused": 200,
    }
    assert found["goodput"] == pytest.approx(190 / 350)
    assert (found["unit"], found["hours_lost"]) == (
        "GPU-hours",
        pytest.approx({"first start": 0.2, "saving": 0.2, "hung": 1.2}),
    )


def test_the_page_in_a_real_browser(run, tmp_path):
    page = tmp_path / "report.html"
    assert main(["report", str(run.path), "--output", str(page)]) == 0
    quiet = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    quiet += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = [
        tool("chromium"),
        "--headless",
        *quiet,
        f"--user-data-dir={tmp_path}/profile",
        "--dump-dom",
        page.as_uri(),
    ]
    dom = subprocess.run(
        command + ["--no-sandbox"] * (os.geteuid() == 0), capture_output=True, text=True, timeout=200
    ).stdout
    assert '<h2>&lt;img src=x onerror="alert(1)"&gt; \\ &amp; é' in dom
    assert '<rect class="redone"' in dom and dom.count("<polyline") == 2 and 'class="cut"' in dom
    assert not re.search(r"<script|<link|<img |https?:", re.sub('"[^"]*"', "", dom))


def test_metrics_pass_promtool_and_an_unreadable_run_is_skipped(run, tmp_path, capsys):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/run.json").write_text("{")
    file = tmp_path / "resumer.prom"
    run.write_mirrored(Mirrored("s3://bucket/run", step=12, time=1.0))
    assert (
        main(
            [
                "metrics",
                str(run.path.parent),
                str(tmp_path),
                "--output",
                str(file),
            ]
        )
        == 0
    )
    assert "skipping" in capsys.readouterr().err
    with file.open() as text:
        subprocess.run([tool("promtool"), "check", "metrics"], stdin=text, check=True)
    lines = file.read_text().splitlines()
    assert "resumer_unreadable_runs 1.0" in lines
    assert (
        f'resumer_step{{run="<img src=x onerror=\\"alert(1)\\"> \\\\ & é",run_dir="{run.path}"}} 12.0'
        in lines
    )
    used = set(re.findall(r"resumer_\w+", (ROOT / "templates/alerts.yaml").read_text()))
    assert used <= {line.partition("{")[0] for line in lines}


def test_the_alert_rules_fire_for_a_stalled_run_and_not_for_a_healthy_one(tmp_path):
    def series(run, stamps):
        labels = f'run="{run}",run_dir="/{run}"'
        values = {"last_progress": stamps, "last_checkpoint": stamps, "attempt_start": "0x200"}
        rows = [
            {"series": f"resumer_{name}_timestamp_seconds{{{labels}}}", "values": v}
            for name, v in values.items()
        ]
        return [*rows, {"series": f'resumer_run_state{{{labels},state="running"}}', "values": "1x200"}]

    firing = 'count by (alertname, run) (ALERTS{alertstate="firing"})'
    expected = [
        {"labels": f'{{alertname="{name}",run="stuck"}}', "value": 1}
        for name in ("ResumerRunStalled", "ResumerCheckpointOld")
    ]
    test = {"interval": "1m", "input_series": series("stuck", "0x200") + series("fine", "0+60x200")}
    test["promql_expr_test"] = [{"expr": firing, "eval_time": "3h", "exp_samples": expected}]
    (tmp_path / "test.yaml").write_text(
        json.dumps({"rule_files": [str(ROOT / "templates/alerts.yaml")], "tests": [test]})
    )
    subprocess.run([tool("promtool"), "test", "rules", tmp_path / "test.yaml"], check=True)


@pytest.mark.parametrize("terminal", [False, True])
def test_watch_is_plain_unless_on_a_terminal(run, terminal):
    command = [sys.executable, "-m", "resumer", "status", "--watch", str(run.path)]
    on_terminal = [sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])"] * terminal
    env = {**os.environ, "TERM": "xterm"}
    shown = subprocess.run(
        on_terminal + command, capture_output=True, text=True, stdin=subprocess.DEVNULL, env=env
    ).stdout
    assert "crashed" in shown and re.search("[▁-█]{2}", shown)
    assert ("\x1b[" in shown) == terminal
