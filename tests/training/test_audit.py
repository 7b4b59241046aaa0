"""Every resume compares the script's variables with those of the save, and names what differs."""

import json

import pytest

from resumer.cli.main import main
from tests.support import idioms, ranks

LOOP = """
run.track(model=model, optimizer=optimizer)
for epoch in run.epochs(3):
    for x, y in run.batches(loader):
        {}
result(model)
"""


def whole(set_up, line):
    return idioms.script("run, model, optimizer, loader = start()", set_up, LOOP.format(line))


STEP = "train(run, model, optimizer, x, y * {})"
HIDING_PLACES = {
    "count": ("count = 0", "count += 1; " + STEP.format("count")),
    "model.module.temperature": (
        "model.module.temperature = 1.0",
        "model.module.temperature *= 0.9; " + STEP.format("model.module.temperature"),
    ),
    "model.heat": ("", "model.heat = getattr(model, 'heat', 1) / 2; " + STEP.format("model.heat")),
    "model.module[2].p": ("", "model.module[2].p += 0.05; " + STEP.format(1)),
    "history": ("history = {'losses': [1]}", f"history['losses'].append({STEP.format('len(history[k])')})"),
    "Meter.total": ("class Meter:\n    total = 0", "Meter.total += 1; " + STEP.format("Meter.total")),
    "noise": ("noise = np.random.default_rng(1)", STEP.format("noise.random()")),
    "scale.calls": (
        "def make():\n    calls = []\n    return lambda: calls.append(0) or len(calls)\nscale = make()",
        STEP.format("scale()"),
    ),
    "scheduler": (
        "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)",
        STEP.format(1) + "; scheduler.step()",
    ),
    "average": (
        "average = copy.deepcopy(model.module).eval()",
        "average[0].bias.data.lerp_(model.module[0].bias.data, 0.5); " + STEP.format("average(x).detach()"),
    ),
}


@pytest.mark.parametrize("name", HIDING_PLACES)
def test_state_that_is_not_tracked_is_warned_of_at_once_and_named_on_a_resume(tmp_path, name):
    set_up, line = HIDING_PLACES[name]
    shown = name.replace("[2]", ".2")
    calm, stopped = idioms.assert_named(tmp_path, whole("k = 'losses'\n" + set_up, line), shown, stops=[5])
    assert f"warning: {shown}" in calm.logs[0]
    assert calm.status.exact is True
    assert stopped.status.exact is None


def test_status_gives_the_place_and_the_line_to_add_and_that_line_is_enough(tmp_path, capsys):
    set_up, line = HIDING_PLACES["count"]
    idioms.run(tmp_path, whole(set_up, line), stops=[5])
    number = (tmp_path / "train.py").read_text().splitlines().index(f"        {line}") + 1
    assert main(["status", str(tmp_path / "run"), "--json"]) == 0
    status = json.loads(capsys.readouterr().out)
    assert status["exact"] is None
    (text,) = status["unrestored"]
    assert text.startswith(f"count (train.py:{number})") and 'run.track_variables("count")' in text
    assert main(["status", str(tmp_path / "run")]) == 0
    assert f"count (train.py:{number})" in capsys.readouterr().out
    idioms.assert_exact(tmp_path / "fixed", whole(set_up + '\nrun.track_variables("count")', line), stops=[5])


def test_without_the_audit_that_run_is_called_exact(tmp_path):
    off = "from resumer.training.auditor import Auditor; Auditor.compare = lambda *_, **__: None"
    calm, stopped = idioms.both(tmp_path, whole(*HIDING_PLACES["count"]), stops=[5], SABOTAGE=off)
    assert stopped.results != calm.results and stopped.status.exact is True


def test_state_on_one_rank_alone_is_named(tmp_path):
    text = whole("count = 1", "count += run.rank == 2; " + STEP.format("count"))
    idioms.assert_named(tmp_path, text, "count", stops=[5])


def test_what_is_ignored_raises_no_alarm(tmp_path):
    text = whole("total = 0\nrun.ignore('total')", f"total += {STEP.format(1)}; print(total)")
    idioms.assert_exact(tmp_path, text, stops=[5])


def test_clocks_bars_loggers_files_and_temporary_paths_raise_no_alarm(tmp_path):
    set_up = """
        import datetime, logging, tempfile, tqdm
        began, tick, spent, today = time.time(), time.perf_counter(), 0.0, datetime.datetime.now()
        log, file, bar = logging.getLogger("train"), open("notes", "a"), tqdm.tqdm()
        scratch, stamp = tempfile.mkdtemp(), time.strftime("%H%M%S")
    """
    line = (
        f"{STEP.format(1)}; bar.update(); spent += time.perf_counter() - tick; tick = time.perf_counter(); "
        "log.info('%s', time.time() - began); print(spent, today, scratch, stamp, file=file)"
    )
    idioms.assert_exact(tmp_path, whole(set_up, line) + "os.rmdir(scratch)", stops=[5])


def test_no_value_is_stored_and_no_code_of_the_scripts_runs(tmp_path):
    set_up = """
        class Touchy:
            def __init__(self): self.token = os.environ["PASSPHRASE"]
            def fail(self, *_): os._exit(9)
            __repr__ = __eq__ = __hash__ = __len__ = __iter__ = __bool__ = __getattr__ = __reduce__ = fail
            size = property(fail)
        touchy, token = Touchy(), os.environ["PASSPHRASE"]
    """
    text = whole(set_up, f"{STEP.format(1)}; assert touchy.token == token")
    idioms.assert_exact(tmp_path, text, stops=[5], PASSPHRASE="open-sesame")
    written = (path for path in (tmp_path / "stopped/run").rglob("*") if path.is_file())
    assert not any(b"open-sesame" in path.read_bytes() for path in written)


def test_a_million_items_are_sampled(tmp_path):
    set_up = "rows = [{'text': str(n)} for n in range(10**6)]"
    stopped = idioms.assert_exact(tmp_path, whole(set_up, STEP.format("len(rows)")), count=1, stops=[5])
    manifest = max((tmp_path / "stopped/run/checkpoints").glob("step-*/manifest.json"))
    assert stopped.status.exact and manifest.stat().st_size < 20_000


def test_if_it_cannot_look_it_says_so_and_training_goes_on(tmp_path):
    broken = "from resumer.exactness import describe; describe.describe = lambda *_, **__: 1 / 0"
    calm, stopped = idioms.both(tmp_path, whole("", STEP.format(1)), stops=[5], SABOTAGE=broken)
    assert stopped.results == calm.results
    assert "could not be checked (ZeroDivisionError" in calm.logs[0]
    assert stopped.status.exact is None and "could not be looked at" in stopped.unrestored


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


def test_the_hash_seed_is_fixed_for_a_run(project):
    (project.folder / "words.py").write_text(VOCABULARY)
    project.job(script="words.py", procs_per_node=1, retries=0).submit()
    assert project.reasons() == ["preempted", "preempted", "completed"]
    assert project.status()["exact"] is True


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
