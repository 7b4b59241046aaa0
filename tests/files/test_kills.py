"""Two runs in one folder are killed at random calls into the kernel, in their writes and in their rollbacks."""

import os
import random
import signal
import sys
from pathlib import Path

import pytest

from resumer.files import history, journal
from tests.files import light
from tests.support.project import contents

LAST_STEP = 150


def work_of(name, step):
    with open(f"{name}/log", "a") as log:
        print(step, file=log)
    Path(f"{name}/latest").write_text(f"{name} {step} " * (1 + 99 * (step % 2)))
    Path(f"{name}/draft").write_text(f"{name} {step}")
    os.replace(f"{name}/draft", f"{name}-{step}")
    Path(f"{name}-{step - 2}").unlink(missing_ok=True)


def victim(name, records, seed):
    """Return a script that notes its checkpoints, and each entry that it has added to the shared file."""

    def note(line):
        assert os.write(records, f"{line}\n".encode())

    def script(attempt):
        chance = random.Random(seed)

        def die(event, _):
            if event.startswith(("open", "os.", "shutil.")) and chance.random() < rate:
                os.kill(os.getpid(), signal.SIGKILL)

        lines = [line.split() for line in os.pread(records, 10**7, 0).decode().splitlines()]
        saved = [list(map(int, line[2:])) for line in lines if line[:2] == ["saved", name]]
        first, *mark = saved[-1] if saved else (0, 0, 0)
        os.makedirs(name, exist_ok=True)
        rate = 0 if seed is None else chance.choice([0, 0.03])
        sys.addaudithook(die)
        note(f"rolling {name}")
        attempt.resume(tuple(mark))
        note(f"rolled {name}")
        rate = 0 if seed is None else 0.004
        marks = [tuple(mark)]
        for step in range(first, LAST_STEP):
            if step % 3 == 0:
                marks.append(attempt.save())
                note(f"saved {name} {step} {marks[-1][0]} {marks[-1][1]}")
                attempt.prune(marks[-2:])
            work_of(name, step)
            with open("shared", "a") as shared:
                print(word := f"{name}-{attempt.folder.number}-{step}", file=shared)
            note(f"wrote {word}")
        os.kill(os.getpid(), signal.SIGKILL) if seed is not None else None

    return script


@pytest.mark.parametrize("kills", [10, 100])
@pytest.mark.long(from_case=1)
def test_two_runs_that_share_a_folder_lose_no_file_to_kills(tmp_path, monkeypatch, kills):
    (work := tmp_path / "work").mkdir()
    for module in (history, journal):
        monkeypatch.setattr(module, "LARGE_BYTES", 100)
    monkeypatch.setitem(globals(), "LAST_STEP", 2 * kills)
    (plain := tmp_path / "plain").mkdir()
    monkeypatch.chdir(plain)
    for name in "ab":
        (plain / name).mkdir()
        for step in range(LAST_STEP):
            work_of(name, step)
    runs = {name: light.new_run(tmp_path / name) for name in "ab"}
    records = os.open(tmp_path / "records", os.O_RDWR | os.O_CREAT | os.O_APPEND)
    for turn in [*range(kills // 2), None]:
        before = {path.read_bytes() for path in work.rglob("[!.]*") if path.is_file()}
        seeds = {name: None if turn is None else f"{name}{turn}" for name in runs}
        children = [light.start(run, work, victim(name, records, seeds[name])) for name, run in runs.items()]
        assert {os.waitpid(child, 0)[1] for child in children} == {0 if turn is None else signal.SIGKILL}
        kept = [path.read_bytes() for path in tmp_path.glob("[ab]/attempts/*/files/**/log")]
        logs = [path.read_bytes() for path in work.glob("*/log")]
        for old in (text for text in before if text.startswith(b"0\n")):
            assert any(log.startswith(old) for log in kept + logs)
    os.close(records)
    lines = (tmp_path / "records").read_text().splitlines()
    assert sum(line.startswith("rolling") for line in lines) > sum(
        line.startswith("rolled") for line in lines
    )
    copies = [work / "shared", *tmp_path.glob("[ab]/attempts/*/files/**/shared")]
    found = {word for path in copies for word in path.read_text().split()}
    assert {line.split()[1] for line in lines if line.startswith("wrote")} <= found
    (work / "shared").unlink()
    assert contents(work) == contents(plain)
