"""A resume restores whatever the loop has changed. `tests/snapshot` has the quick form of the longer tables."""

import re

import pytest
import torch

import resumer
from resumer.cli.main import main
from tests.support import idioms, ranks
from tests.support.kinds_of_state import HIDING_PLACES, HOLDERS, in_a_new_tuple
from tests.support.marks import long_but
from tests.support.plain_loop import STEP, whole

NO_CHANGES = "from resumer.snapshot import entries; entries.write = lambda *_: ([], [])"


@pytest.mark.parametrize("name", long_but(HIDING_PLACES, "count", "model.heat", "gradients"))
def test_state_that_nothing_names_comes_back(tmp_path, name):
    set_up, line = HIDING_PLACES[name]
    idioms.assert_exact(tmp_path, whole(set_up, line), count=1, stops=[2, 5, 8])


def test_without_the_changes_it_does_not_and_the_proof_says_so(tmp_path):
    calm, stopped = idioms.both(tmp_path, whole(*HIDING_PLACES["count"]), 1, stops=[5], SABOTAGE=NO_CHANGES)
    assert stopped.results != calm.results and stopped.status.exact is False


@pytest.mark.long
def test_a_parametrization_that_the_loop_adds_comes_back(tmp_path):
    line = "run.step == 3 and nn.utils.parametrizations.spectral_norm(model[0]); " + STEP.format(1)
    text = whole("", line).replace("start()", "start(lambda bare: bare)")
    idioms.assert_exact(tmp_path, text, count=1, stops=[2, 5, 8])


LIBRARY = """
import itertools, os, random
TABLE, MODE = {"seen": []}, "a"
_calls, _ids, _record, _noise, _lazy = 0, itertools.count(), {"steps": 0}, random.Random(0), None
_ready, _handle = False, None

class Ramp:
    made = 0
    def __call__(self):
        Ramp.made += 1
        return Ramp.made

def draw():
    global _calls, _lazy, _ready, _handle, MODE
    if not _ready:
        _ready, _handle = True, os.open(__file__, os.O_RDONLY)
    os.fstat(_handle)
    _calls += 1
    _record["steps"] += 1
    _lazy = _lazy or random.Random(1)
    MODE += "a"
    return _calls + next(_ids) + _record["steps"] + _noise.random() + _lazy.random()
"""


@pytest.mark.long
def test_a_librarys_counters_and_generators_come_back_and_its_flags_and_handles_do_not(tmp_path):
    (packages := tmp_path / "site-packages/library").mkdir(parents=True)
    (packages / "__init__.py").write_text("from library.core import Ramp, draw")
    (packages / "core.py").write_text(LIBRARY)
    set_up = f"sys.path.append({str(packages.parent)!r}); import library; ramp = library.Ramp()"
    scale = "(library.draw() + ramp() + len(library.core.TABLE['seen']) + len(library.core.MODE))"
    text = whole(set_up, "library.core.TABLE['seen'].append(1); " + STEP.format(scale))
    idioms.assert_exact(tmp_path, text, count=1, stops=[2, 5, 8])
    off = "from resumer.snapshot import outside; outside.roots = lambda _: {}"
    idioms.assert_differs_without(off, tmp_path / "off", text, count=1, stops=[5])


def test_a_secret_that_the_loop_puts_in_the_environment_is_not_stored(tmp_path):
    line = "os.environ['API_TOKEN'] = 'sesame'[::-1] + str(run.step); " + STEP.format(1)
    idioms.assert_exact(tmp_path, whole("", line), count=1, stops=[5])
    written = (path for path in (tmp_path / "stopped/run").rglob("*") if path.is_file())
    assert not any(b"emases" in path.read_bytes() for path in written)


SWITCHES = """
    run, model, optimizer, loader = start()
    torch.set_float32_matmul_precision("high")
    seen = []
    for epoch in run.epochs(4):
        if epoch == 1:
            torch.set_float32_matmul_precision("highest")
            torch.backends.cudnn.conv.fp32_precision = "ieee"
        for x, y in run.batches(loader):
            train(run, model, optimizer, x, y)
            if run.step == 9:
                torch.set_default_dtype(torch.float64)
                torch.set_num_threads(2)
                torch.backends.mha.set_fastpath_enabled(False)
                np.seterr(under="warn")
                torch.set_flush_denormal(True)
                torch.set_autocast_dtype("cpu", torch.float16)
            seen.append((torch.get_num_threads(), torch.tensor(1e-320).item() > 0, torch.get_autocast_dtype("cpu")))
            seen.append((torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.conv.fp32_precision))
            seen.append((torch.backends.mha.get_fastpath_enabled(), np.geterr()))
            seen.append(torch.ones(1).div(3).item())
    result(model, seen)
"""


@pytest.mark.long
def test_torchs_switches_come_back(tmp_path):
    idioms.assert_exact(tmp_path, SWITCHES, count=1, stops=[2, 6, 14])
    off = "from resumer.snapshot.outside import Switches; Switches.assign = lambda *_: None"
    idioms.assert_differs_without(off, tmp_path / "off", SWITCHES, count=1, stops=[14])


def test_a_switch_that_the_epochs_start_turns_and_an_iteration_turns_back_stays_back(tmp_path):
    text = """
        run, model, optimizer, loader = start()
        for epoch in run.epochs(2):
            torch.set_default_dtype(torch.float64)
            for x, y in run.batches(loader):
                torch.set_default_dtype(torch.float32) if run.batch == 0 else None
                train(run, model, optimizer, x, y)
            model.module[3].bias.data += torch.randn(100)[0].float()
        result(model)
    """
    idioms.assert_exact(tmp_path, text, count=1, stops=[2, 6])


READERS = {
    "globals": "def read(): return globals()['best']",
    "eval": "def read(): return eval('best')",
    "sys.modules": "def read(): return getattr(sys.modules[__name__], 'best')",
    "a frame": "def read(): return sys._getframe(1).f_globals['best']",
    "the module": "import __main__ as main\ndef read(): return main.best",
}


@pytest.mark.parametrize("how", READERS)
@pytest.mark.long(from_case=1)
def test_a_variable_that_is_only_read_by_name_comes_back(tmp_path, how, monkeypatch):
    # The preamble's own `exec` would make resumer save every variable, whatever the reader.
    monkeypatch.setattr(idioms, "PREAMBLE", re.sub(r"(?m)^exec\(.*", "", idioms.PREAMBLE))
    line = STEP.format(1) + "\n        if run.step == 2: best = 2"
    text = whole(READERS[how] + "\nbest = -1", line).replace("result(model)", "result(model, read())")
    assert "(2,)" in idioms.assert_exact(tmp_path, text, count=1, stops=[5]).results["result-0"]


@pytest.mark.parametrize("name", ["datasets", "rich", "lightning"])
@pytest.mark.long(from_case=1)
def test_a_module_of_the_project_may_have_a_librarys_name(tmp_path, name):
    (tmp_path / f"{name}.py").write_text("class Curriculum:\n    def __init__(self): self.seen = 0")
    set_up = f"""
        sys.path.insert(0, {str(tmp_path)!r}); sys.modules.pop({name!r}, None)
        curriculum = __import__({name!r}).Curriculum()
    """
    line = "curriculum.seen += 1; " + STEP.format("(curriculum.seen if run.step > 8 else 1)")
    idioms.assert_exact(tmp_path, whole(set_up, line), count=1, stops=[5])


def test_without_its_table_a_set_is_iterated_in_another_order(tmp_path):
    off = "from resumer.snapshot import writer; from resumer.snapshot import reader; reader.sets = writer.sets = "
    off += "type('Off', (), {'arrange': print, 'layout': len})"
    idioms.assert_differs_without(off, tmp_path, whole(*HIDING_PLACES["a set's order"]), count=1, stops=[5])


def test_a_python_whose_bytecode_is_misread_is_refused(tmp_path):
    misread = "from resumer.cpython import liveness; liveness._LOADS = liveness._LOADS[1:]"
    result = ranks.launch(idioms.write(tmp_path, whole("", STEP.format(1))), 1, env={"SABOTAGE": misread})
    assert result.codes == [1] and "cannot read the bytecode" in result.log


def test_state_on_one_rank_alone_comes_back(tmp_path):
    idioms.assert_exact(
        tmp_path, whole("count = 1", "count += run.rank == 2; " + STEP.format("count")), stops=[5]
    )


def test_models_and_optimizers_are_named_after_their_variables(tmp_path):
    idioms.run(tmp_path, whole(*HIDING_PLACES["scheduler"]), count=1)
    saved = resumer.load(tmp_path / "run")
    assert saved.keys() >= {"model", "optimizer", "scheduler"} and saved["scheduler"]["last_epoch"] == 12
    assert main(["export", str(tmp_path / "run"), "--to", str(tmp_path / "weights.pt")]) == 0
    assert torch.load(tmp_path / "weights.pt").keys() == saved["model"].keys()


def test_a_model_under_another_name_is_no_silent_start_from_zero(tmp_path):
    script = idioms.write(tmp_path, text := whole("", STEP.format(1)))
    ranks.launch(script, 1, env={"STOPS": "[5]"})
    result = ranks.launch(idioms.write(tmp_path, text.replace("model", "net")), 1)
    assert result.codes == [1] and "the checkpoint holds model, optimizer" in result.log


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.long(from_case=1)
def test_a_new_tuple_keeps_the_live_object_that_cannot_be_stored(tmp_path, holder):
    calm, stopped = idioms.both(tmp_path, whole(*in_a_new_tuple(holder)), 1, [5])
    assert stopped.results == calm.results


def test_a_large_array_that_begins_to_change_late_is_in_the_next_checkpoint(tmp_path):
    set_up = "table = np.ones(1000)"
    line = "table[0] += run.step > 4; " + STEP.format("table[0]") + "; time.sleep(0.02)"
    late = "from resumer.snapshot import baseline; baseline.AT_ONCE_BYTES = baseline.SMALL_BYTES = 0"
    text = whole(set_up, line).replace("start()", "start(every='2 steps')")
    stopped = idioms.assert_exact(tmp_path, text, count=1, stops=[], kills=[10], SABOTAGE=late)
    assert "a large object has begun to change" in stopped.logs[0]


def test_what_has_not_changed_is_not_stored_and_no_code_of_the_scripts_runs(tmp_path):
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


@pytest.mark.long
def test_a_million_items_that_stay_as_they_are_take_no_room(tmp_path):
    set_up = "rows = [{'text': str(n)} for n in range(10**6)]"
    stopped = idioms.assert_exact(tmp_path, whole(set_up, STEP.format("len(rows)")), count=1, stops=[5])
    newest = max((tmp_path / "stopped/run/checkpoints").glob("step-*"))
    assert stopped.status.exact and sum(each.stat().st_size for each in newest.iterdir()) < 200_000
