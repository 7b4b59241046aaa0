"""The tests' own set-up, with stand-ins for apt-get and dpkg-query."""

import os
import subprocess

import pytest

from tests.support.project import ROOT

PROGRAMS = {
    # As the real one, it fails if another is at work.
    "apt-get": 'mkdir busy || exit 100; sleep 0.1; [ "$1" = update ] || echo "$*" >>installed; rmdir busy',
    "dpkg-query": 'grep -qsw "$3" installed && echo installed || echo half-configured',
}


@pytest.mark.skipif(not os.path.isdir("/var/lib/apt"), reason="it is for Debian")
def test_installations_at_the_same_time_take_turns_and_none_is_made_twice(tmp_path):
    for name, text in PROGRAMS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    calls = [
        subprocess.Popen([ROOT / "scripts/install-packages", package], cwd=tmp_path, env=env)
        for package in ("one", "two", "one")
    ]
    assert [call.wait() for call in calls] == [0, 0, 0]
    assert sorted(line.split()[-1] for line in (tmp_path / "installed").read_text().splitlines()) == [
        "one",
        "two",
    ]
