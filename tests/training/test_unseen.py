"""What a resume cannot vouch for is named, and what is harmless is not."""

import base64
import json
import zlib

import pytest
import safetensors.numpy

from resumer.cli.main import main
from tests.support import idioms, ranks
from tests.support.kinds_of_state import UNSEEN
from tests.support.marks import long_but
from tests.support.plain_loop import STEP, whole


# On real ranks a mapped file is watched with the script's other files, and tests/files has its cases.
@pytest.mark.parametrize(
    "name", long_but([name for name in UNSEEN if name != "visits"], "ticks", "warm", "ahead")
)
def test_what_no_checkpoint_can_hold_is_named_at_once(tmp_path, name, capsys):
    calm, _ = idioms.assert_named(tmp_path, whole(*UNSEEN[name]), f"{name} is ", count=1, stops=[5])
    assert calm.logs[0].count(f"may not be exact: {name} is ") == 1
    assert main(["status", str(tmp_path / "calm/run"), "--json"]) == 0
    status = json.loads(capsys.readouterr().out)
    assert status["exact"] is None and len(status["unrestored"]) == 1


def test_a_shard_that_was_opened_just_before_the_stop_is_named(tmp_path):
    set_up = "open('a', 'w').write('1' * 20); open('b', 'w').write('5' * 20); shard = open('a', 'rb')"
    line = STEP.format("(int(shard.read(1)) if run.step > 6 else 1)")
    line += "\n        if run.step == 4: shard = open('b', 'rb')"
    idioms.assert_named(tmp_path, whole(set_up, line), "shard holds a file", count=1, stops=[5])


def test_an_archive_that_the_loop_swaps_is_named_and_one_that_it_opens_late_is_not(tmp_path):
    set_up = """
        import zipfile
        for name in "12":
            with zipfile.ZipFile(name, "w") as out: out.writestr("scale", name)
        shard, late = zipfile.ZipFile("1"), None
    """
    line = "late = late or zipfile.ZipFile('1'); " + STEP.format(
        "(int(shard.read('scale')) if run.step > 6 else 1)"
    )
    line += "\n        if run.step == 2: shard = zipfile.ZipFile('2')"
    _, stopped = idioms.assert_named(
        tmp_path, whole(set_up, line), "shard was not restored", count=1, stops=[5]
    )
    assert "late" not in stopped.unrestored


def test_what_a_restore_could_not_build_is_named_before_any_stop(tmp_path):
    set_up = """
        class Unbuildable(bytearray):
            def __setstate__(self, state): raise NotImplementedError
        kept = None
    """
    line = "kept = kept or Unbuildable(b'1'); kept.mark = 1; " + STEP.format(1)
    outcome = idioms.run(tmp_path, whole(set_up, line), count=1)
    assert outcome.status.exact is None and "kept could not be restored: building it" in outcome.unrestored
    assert outcome.logs[0].index("kept could not be restored") < outcome.logs[0].index("saved step")


def test_the_rehearsal_runs_no_finalizer(tmp_path):
    set_up = """
        class Scratch:
            def __del__(self, out=sys.stdout): print("REMOVED", file=out)
        scratch = None
    """
    text = whole(set_up, "scratch = scratch or Scratch(); " + STEP.format(1)) + "print('END')"
    (log,) = idioms.run(tmp_path, text, count=1).logs
    assert "REMOVED" not in log.partition("END")[0]


def test_a_secret_that_the_loop_obtains_is_named_and_none_is_stored(tmp_path):
    set_up = """
        import types
        client = types.SimpleNamespace(api_key="-".join(["SECRET", "of", "setup"]), pad_token="<pad>")
    """
    line = (
        "client.headers = {'Authorization': f'Bearer {client.api_key}'}; client.pad_token += '!'; "
        "client.access_token = f'SECRET-{run.step}'; client.raw = os.environ['API_KEY'].encode(); "
        + STEP.format("(len(client.headers['Authorization']) + len(client.pad_token))")
    )
    calm, stopped = idioms.both(tmp_path, whole(set_up, line), 1, [5], API_KEY="SECRET-of-env")
    assert stopped.results == calm.results
    named = [text.partition(" holds a secret")[0] for text in stopped.status.progress.unrestored]
    assert sorted(named) == ["client.access_token", "client.raw"]
    for path in (tmp_path / "stopped/run/checkpoints").glob("*/rank-*"):
        index = zlib.decompress(safetensors.numpy.load_file(path)[".index"])
        assert b"pad" in index and b"SECRET" not in index and base64.b64encode(b"SECRET") not in index


POOL = "from concurrent.futures import ThreadPoolExecutor; pool = ThreadPoolExecutor(1); job = pool.submit(int, 1)"


def test_a_shard_that_a_pool_loads_ahead_is_named(tmp_path):
    line = STEP.format("(job.result() if run.step > 6 else 1)")
    line += "\n        if run.step == 2: job = pool.submit(int, 5)"
    idioms.assert_named(tmp_path, whole(POOL, line), "job ", "holds a Future", count=1, stops=[5])


def test_work_that_a_pool_has_done_with_no_result_raises_no_alarm(tmp_path):
    line = "job.result(); job = pool.submit(print); job.result(); " + STEP.format(1)
    idioms.assert_exact(tmp_path, whole(POOL, line), count=1, stops=[5])


def test_the_advice_for_a_generator_is_enough(tmp_path):
    set_up, line = UNSEEN["ticks"]
    fixed = set_up.replace("(n for", "run.stream(n for")
    idioms.assert_exact(tmp_path, whole(fixed, line), count=1, stops=[5])


def test_what_is_ignored_is_neither_saved_nor_named(tmp_path):
    set_up = UNSEEN["ticks"][0] + "\nseen = []\nrun.ignore('ticks', 'seen')"
    text = whole(set_up, f"{STEP.format(1)}; seen.append(next(ticks))") + "print('SEEN', len(seen))"
    assert "SEEN 7" in idioms.assert_exact(tmp_path, text, count=1, stops=[5]).logs[-1]


def test_a_set_up_that_does_not_repeat_is_named(tmp_path):
    text = whole("shift = random.SystemRandom().random()", STEP.format("(shift if run.step > 8 else 1)"))
    idioms.assert_named(tmp_path, text, "shift is set up otherwise", count=1, stops=[5])
    tracked = text.replace("shift = ", "run.track_variables('shift'); shift = ")
    assert idioms.run(tmp_path / "tracked", tracked, count=1, stops=[5]).status.exact is True


def test_a_run_that_never_trained_is_not_called_exact(tmp_path):
    outcome = idioms.run(tmp_path, whole("loader = []", "pass").replace("epochs(3)", "epochs(0)"), count=1)
    assert (outcome.status.state, outcome.status.exact) == ("completed", None)


def test_clocks_bars_loggers_files_and_temporary_paths_raise_no_alarm(tmp_path):
    set_up = """
        import datetime, logging, sqlite3, tempfile, tqdm
        began, tick, spent, today = time.time(), time.perf_counter(), 0.0, datetime.datetime.now()
        log, file, bar = logging.getLogger("train"), open("notes", "a"), tqdm.tqdm()
        records = sqlite3.connect("records")
        scratch, stamp = tempfile.mkdtemp(), time.strftime("%H%M%S")
    """
    line = (
        f"{STEP.format(1)}; bar.update(); spent += time.perf_counter() - tick; tick = time.perf_counter(); "
        "log.info('%s', time.time() - began); print(spent, today, records, scratch, stamp, file=file)"
    )
    idioms.assert_exact(tmp_path, whole(set_up, line) + "os.rmdir(scratch)", count=1, stops=[5])


def test_if_it_cannot_look_it_says_so_and_training_goes_on(tmp_path):
    broken = "from resumer.snapshot import entries; entries.write = lambda *_, **__: 1 / 0"
    calm, stopped = idioms.both(tmp_path, whole("", STEP.format(1)), stops=[5], SABOTAGE=broken)
    assert stopped.results == calm.results
    assert "could not be looked at (ZeroDivisionError" in calm.logs[0]
    assert stopped.status.exact is None and "could not be looked at" in stopped.unrestored


def test_a_changed_script_goes_on_from_a_save_that_could_not_look(tmp_path):
    """That checkpoint has the epoch's waypoints, but no table of objects."""
    broken = (
        "from resumer.training.components import object_capture; object_capture._unseen = lambda *_: 1 / 0"
    )
    text = whole("", STEP.format(1))
    env = {"STOPS": "[5]", "SABOTAGE": broken}
    assert ranks.launch(idioms.write(tmp_path, text), 1, env=env).codes == [ranks.STOPPED]
    changed = idioms.run(tmp_path, text + "print('done')", count=1)
    assert "holds only the objects that the script tracked" in changed.unrestored
