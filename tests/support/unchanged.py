"""A script that never imports resumer, with awkward arguments."""

import json

UNCHANGED = """\
import json, os, pathlib, signal, sys, time
import helper
stopping = []
signal.signal(signal.SIGUSR2, lambda *_: stopping.append(1))
own = pathlib.Path(f"own-{os.environ['RANK']}")
if not own.exists():
    pathlib.Path(f"ready-{os.environ['RANK']}").touch()
    while not stopping:
        time.sleep(0.02)
    own.touch()
    sys.exit(0)
beside = (pathlib.Path(__file__).parent / "data/x.bin").read_text()
print(json.dumps([sys.argv[1:], os.environ["A"], os.environ["B"], open("data/x.bin").read(), beside, helper.N]))
"""

AWKWARD = ["1e-4", "010", "no", "a b", "$(touch owned)", 'it\'s "so"', "%j", "two\nlines", ""]


def write_unchanged(project, **keys):
    (project.folder / "data").mkdir()
    (project.folder / "data/x.bin").write_text("data")
    (project.folder / "helper.py").write_text("N = 1")
    (project.folder / "plain.py").write_text(UNCHANGED)
    return project.job(
        script="plain.py",
        args=AWKWARD,
        env={"A": "$$HOME `x`"},
        setup=["echo noise", "export B=$((1+1))"],
        **keys,
    )


def assert_unchanged_ran(project, run="job.yaml"):
    printed = [line for line in project.resumer("logs", run).stdout.splitlines() if line.startswith("[[")]
    assert json.loads(printed[0]) == [AWKWARD, "$HOME `x`", "2", "data", "data", 1]
    assert not (project.folder / "owned").exists()
    assert project.status(run)["exact"] is None
    assert "its own affair" in project.resumer("status", run).stdout
