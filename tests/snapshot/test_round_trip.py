"""Build a script's objects twice, save the first's changes, put them into the second, and compare.

The reference is plain Python. `tests/training/test_changes.py` and `test_unseen.py` give the same cases to real ranks.
"""

import copy

import pytest

from tests.support.kinds_of_state import HIDING_PLACES, HOLDERS, UNSEEN, in_a_new_tuple

STEPS = 12
NEED_GRADIENTS = {"gradients", "a library's object"}
OF_THE_PROCESS = {
    "the environment",
    "an attribute given to a module",
    "a hook on all modules",
    "a progress bar",
}
CASES = {name: case for name, case in HIDING_PLACES.items() if name not in NEED_GRADIENTS | OF_THE_PROCESS}
CASES |= {f"a new tuple in a {name}": in_a_new_tuple(holder) for name, holder in HOLDERS.items()}


def plain(attempt, case):
    script = attempt(*case)
    script.train(0, STEPS)
    return script.weights()


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_it_comes_back(attempt, case):
    expected = plain(attempt, case)
    saved = None
    for start, end in [(0, 2), (2, 5), (5, 8), (8, STEPS)]:
        script = attempt(*case)
        script.enter_loop()
        if saved:
            script.restore(*saved)
        script.train(start, end)
        saved = script.save()
    assert script.weights() == expected


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_state_dicts_of_model_and_optimizer_are_not_enough(attempt, case):
    expected = plain(attempt, case)
    first = attempt(*case)
    first.train(0, 5)
    second = attempt(*case)
    second.script.model.load_state_dict(first.script.model.state_dict())
    second.script.optimizer.load_state_dict(copy.deepcopy(first.script.optimizer.state_dict()))
    second.train(5, STEPS)
    assert second.weights() != expected


@pytest.mark.parametrize("name", UNSEEN)
def test_what_no_checkpoint_can_hold_is_named(attempt, name):
    script = attempt(*UNSEEN[name])
    script.enter_loop()
    script.train(0, 5)
    assert script.unseen() == {name}
