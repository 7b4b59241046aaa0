"""Run the toy job, and compare what it saw with an uninterrupted run."""

import functools
import json
import tempfile
from pathlib import Path

from tests.support import ranks

ELASTIC = {
    "logical": 12,
    "length": 100,
    "batch_size": 3,
    "batchnorm": True,
    "workers": 1,
    "epochs": 2,
    "clip": True,
}

# Keys of a case that disturb a run, and must not change its result.
_DISTURBANCES = {
    *("stop", "kill", "save", "wait", "ranks", "signal", "children", "hold", "pace", "start", "writing"),
    *(
        "freeze",
        "sleep",
        "raise_and_block",
        "late",
        "late_seconds",
        "own_handler",
        "hold_at_start",
        "run_dir",
    ),
    *("always_raise", "on_node", "count_loads"),
}


def outcome(run_dir):
    """Each rank's final state and view of each step, and the logged values. A step done twice must agree."""
    run_dir, seen = Path(run_dir), {}
    for path in run_dir.glob("seen-*"):
        rows = seen[path.stem] = []
        for row in map(json.loads, path.read_text().splitlines()):
            if row not in rows:
                rows.append(row)
    finals = {path.name: path.read_text() for path in run_dir.glob("final-*")}
    assert finals, "the run did not get to its end"
    return {"seen": seen, "final": finals, "metrics": (run_dir / "metrics.jsonl").read_text()}


@functools.cache
def _reference(text, count):
    with tempfile.TemporaryDirectory() as folder:
        result = ranks.launch("toy.py", count, case={**json.loads(text), "run_dir": folder})
        assert not any(result.codes), result
        return outcome(folder)


def reference(case=None, count=3):
    calm = {key: value for key, value in (case or {}).items() if key not in _DISTURBANCES}
    return _reference(json.dumps(calm, sort_keys=True), count)


def attempt(run_dir, count=3, args=(), **case):
    return ranks.launch("toy.py", count, case={**case, "run_dir": str(run_dir)}, args=args)


def finish(run_dir, count=3, **case):
    return ranks.until_done("toy.py", count, case={**case, "run_dir": str(run_dir)})


def assert_exact(run_dir, count=3, **case):
    results = finish(run_dir, count, **case)
    assert outcome(run_dir) == reference(case, count[0] if isinstance(count, list) else count)
    assert "no longer exact" not in "".join(result.log for result in results)
    return results


def steps_saved(run_dir):
    return sorted(int(path.name[5:]) for path in Path(run_dir, "checkpoints").glob("step-*"))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}
