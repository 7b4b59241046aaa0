"""Python's generators, which can be stored only once they have finished."""

import pytest

from tests.support import idioms

SCRIPT = """
class Box:
    def __init__(self, inner): self.inner = inner
def numbers(first, count=1): yield from range(first, first + count)
run, model, optimizer, loader = start()
{before}
for epoch in run.epochs(4):
    {in_epoch}
    for x, y in run.batches(loader):
        {in_step}
        train(run, model, optimizer, x, y)
    {after_pass}
result(model)
"""
RARELY = "if run.step % 5 == 4: y = y + sum(extra)"
"""So that the proof's one step does not see it."""


def script(before="pass", in_epoch="pass", in_step="pass", after_pass="pass"):
    return SCRIPT.format(before=before, in_epoch=in_epoch, in_step=in_step, after_pass=after_pass)


FINISHED = {
    "from the set-up": script("extra = numbers(1)", in_step=RARELY),
    "in a tuple": script("held = (numbers(1),)", in_step=RARELY.replace("extra", "held[0]")),
    "from the epoch": script(in_epoch="extra = numbers(1)", in_step="if run.batch != 2: y = y + sum(extra)"),
}


@pytest.mark.parametrize("name", FINISHED)
@pytest.mark.long(from_case=1)
def test_one_that_has_finished_stays_so(tmp_path, name):
    idioms.assert_exact(tmp_path, FINISHED[name], count=1, stops=[6])


def test_one_that_the_start_of_the_epoch_makes_again_raises_no_alarm(tmp_path):
    text = script(in_epoch="extra = numbers(epoch)", after_pass="model.module[0].bias.data += sum(extra)")
    idioms.assert_exact(tmp_path, text, count=1, stops=[6])


NOT_BEGUN = {
    "from a step": script("extra = numbers(1)", in_step=f"{RARELY}; extra = numbers(run.step)"),
    "from the last epoch": script(
        "extra = numbers(1)", after_pass="model.module[0].bias.data += sum(extra); extra = numbers(5)"
    ),
}


@pytest.mark.parametrize("name", NOT_BEGUN)
@pytest.mark.long(from_case=1)
def test_one_that_the_loop_has_made_and_not_begun_is_named(tmp_path, name):
    _, stopped = idioms.assert_named(tmp_path, NOT_BEGUN[name], "a generator", count=1, stops=[6])
    assert stopped.unrestored.startswith("extra ")


@pytest.mark.parametrize(
    ("made", "reached"),
    [
        ("[{}, 2]", "held[0]"),
        ("{{'key': Box(({},))}}", "held['key'].inner[0]"),
        ("Box([{}])", "held.inner[0]"),
    ],
)
@pytest.mark.long(from_case=1)
def test_a_new_holder_gets_the_one_that_the_old_holder_has(tmp_path, made, reached):
    line = f"held = {made.format('numbers(1, 99)')}"
    text = script(line, in_step=f"y = y * next({reached})\n        if run.step == 2: {line}")
    _, stopped = idioms.both(tmp_path, text, count=1, stops=[6])
    assert (stopped.status.state, stopped.status.exact is True) == ("completed", False)
    assert "a generator" in stopped.unrestored
