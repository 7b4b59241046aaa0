"""What could differ between attempts is held fixed, or leaves its mark on the run."""

import json

import pytest

from tests.support import idioms, ranks
from tests.support.plain_loop import STEP, whole


def test_a_changed_configuration_file_leaves_its_mark(tmp_path):
    text = whole("scale = json.load(open('config.json'))['scale']", STEP.format(1))
    script = idioms.write(tmp_path, text)
    for scale in (1, 2):
        (tmp_path / "config.json").write_text(json.dumps({"scale": scale}))
        ranks.launch(script, env={"STOPS": "[5]"})
    status = idioms.status(tmp_path)
    assert (status.state, status.exact) == ("completed", None)
    assert "config.json changed at step" in status.progress.changes[0]


VOCABULARY = """
import os, signal, resumer
run = resumer.start(0)
words = list(set("the quick brown fox jumps over a lazy dog".split()))
run.track(seen=(seen := []))
for step in run.steps(6):
    seen.append(words[step])
    if step in (1, 3): signal.raise_signal(signal.SIGUSR1)
assert seen == words[:6]
"""


@pytest.mark.long
def test_the_hash_seed_is_fixed_for_a_run(project):
    (project.folder / "words.py").write_text(VOCABULARY)
    project.job(script="words.py", procs_per_node=1, retries=0).submit()
    assert project.reasons() == ["preempted", "preempted", "completed"]
    assert project.status()["exact"] is True


@pytest.mark.long
def test_changed_args_env_and_code_each_leave_their_mark(project):
    (project.folder / "short.py").write_text(
        "import sys, resumer\nrun = resumer.start(0)\nfor step in run.steps(int(sys.argv[1])): pass"
    )
    project.job(script="short.py", procs_per_node=1, args="2", env={"MODE": "a"}).submit()
    assert (project.status()["exact"], project.status()["changes"]) == (True, [])
    project.job(script="short.py", procs_per_node=1, args="4", env={"MODE": "b"}, allow_changes="args")
    project.submit("--refresh-code")
    status = project.status()
    assert (status["step"], status["exact"]) == (4, None)
    for mark in ("args changed", "env.MODE changed", "--refresh-code"):
        assert mark in " ".join(status["changes"])
