"""A constant of the set-up may happen to equal one attempt's process id, port or time since boot."""

import pytest

from tests.support import idioms
from tests.support.plain_loop import STEP, whole


def process_ids(first, second):
    return (
        "import types; from resumer.snapshot import setup; "
        "setup.os = types.SimpleNamespace(**vars(os)); "
        f"setup.os.getpid = lambda: {second} if os.path.exists('STOPS-5-0') else {first}"
    )


def uptimes(first, second):
    return (
        "import types; from resumer.snapshot import clocks; "
        f"clocks._BEGAN = {second} if os.path.exists('STOPS-5-0') else {first}; "
        "clocks.time = types.SimpleNamespace(time=time.time, monotonic=lambda: clocks._BEGAN)"
    )


PORT_OF_THE_SECOND = (
    "from resumer.patches import before_script; "
    "os.path.exists('STOPS-5-0') and before_script._given_ports.add(50257)"
)


def script(factor="data[0].columns", **settings):
    listed = ", ".join(f"{name}={value}" for name, value in settings.items())
    set_up = f"import argparse; data = {{0: argparse.Namespace(columns=4, {listed})}}"
    return whole(set_up, STEP.format(factor))


COINCIDENCES = {
    "a small id in a container": (script("data[0].rows / 42", rows=42), process_ids(42, 43)),
    "the second process id": (script(length=2048), process_ids(3000, 2048)),
    "a node that has just booted": (script(scale="512 ** 0.5"), uptimes(9e6, 90.0)),
    "the first process id": (script(length=2048), process_ids(2048, 3000)),
    "both process ids, in a list": (script(rows="list(range(2000, 3500))"), process_ids(2048, 3000)),
    "a port": (script(words=50257), PORT_OF_THE_SECOND),
}


@pytest.mark.parametrize("case", COINCIDENCES)
@pytest.mark.long(from_case=3)
def test_a_constant_raises_no_alarm(tmp_path, case):
    text, attempts = COINCIDENCES[case]
    idioms.assert_exact(tmp_path, text, count=1, stops=[5], SABOTAGE=attempts)


@pytest.mark.long
def test_the_true_process_id_raises_none(tmp_path):
    text = script(pid="setup.os.getpid()")
    idioms.assert_exact(tmp_path, text, count=1, stops=[5], SABOTAGE=process_ids(2048, 3000))


@pytest.mark.parametrize(
    "settings",
    [
        {"length": 2048, "rows": "7 + os.path.exists('STOPS-5-0')"},
        {"length": "2048 if os.path.exists('STOPS-5-0') else 4096"},
    ],
    ids=["beside the process id", "that gives the process id"],
)
@pytest.mark.long(from_case=1)
def test_a_true_difference_is_still_named(tmp_path, settings):
    stopped = idioms.run(tmp_path, script(**settings), count=1, stops=[5], SABOTAGE=process_ids(3000, 2048))
    assert "data[0] is set up otherwise" in stopped.unrestored
    assert stopped.status.exact is not True
