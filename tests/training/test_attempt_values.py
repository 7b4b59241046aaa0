"""Flags and deadlines belong to one attempt, and a loop that was left goes on once the script would stay."""

import pytest

from tests.support import unedited

LOOP = """
    model, optimizer = network()
    {before}
    for step in range(12):
        {first}
        train(model, optimizer, torch.randn(4, 4))
        tick(step)
        {last}
    result(model, step)
"""


def script(before="pass", first="pass", last="pass"):
    return LOOP.format(before=before, first=first, last=last)


FLAG = """
    model, optimizer = network()
    loader, told = batches(), []
    signal.signal(signal.SIGTERM, lambda *_: (told.append(1), print("the handler ran")))
    for epoch in range(4):
        for i, x in enumerate(loader):
            train(model, optimizer, x)
            tick(epoch, i)
        if told:
            break
    result(model, epoch)
"""


def test_a_flag_that_the_scripts_handler_sets_is_not_restored(tmp_path):
    _, disturbed = unedited.assert_as_plain(tmp_path, FLAG, {"0.1": "TERM", "1.2": "TERM"})
    assert disturbed.log.count("the handler ran") == 2


def test_if_the_handler_ran_ahead_of_the_save_it_would_be(tmp_path):
    off = "from resumer.patches.stop_signals import StopFlag; StopFlag.hold = lambda self: None"
    plain, disturbed = unedited.both(tmp_path, FLAG, {"0.1": "TERM"}, SABOTAGE=off)
    assert disturbed.results != plain.results


def test_a_handler_that_exits_costs_no_step(tmp_path):
    text = script("signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))")
    plain, disturbed = unedited.assert_as_plain(tmp_path, text, {"4": "TERM"})
    assert disturbed.ticks == plain.ticks


# Each attempt begins ten hours after the one before.
LATER = (
    "real = time.time; time.time = (lambda real, late: lambda: real() + late)(real, 36000 * signals_sent()); "
)
DEADLINES = {
    "of the set-up": script(LATER + "deadline = time.time() + 3600", "if time.time() > deadline: break"),
    "on the other clock": script(
        "deadline = time.monotonic() + 3600", "if time.monotonic() > deadline: break"
    ),
    "that the loop renews": script(
        LATER + "since = time.time()", "if time.time() - since > 3600: break", "since = time.time()"
    ),
    "that the first step sets": script(
        LATER + "began = None", "began = began or time.time()", "if time.time() - began > 3600: break"
    ),
}


@pytest.mark.parametrize("text", DEADLINES.values(), ids=DEADLINES)
def test_a_deadline_does_not_pass_while_the_run_waits(tmp_path, text):
    unedited.assert_as_plain(tmp_path, text, {"4": "USR2"})


def test_a_bare_except_does_not_go_on_to_a_final_result(tmp_path):
    text = """
        model, optimizer = network()
        def main():
            try:
                for step in range(12):
                    train(model, optimizer, torch.randn(4, 4))
                    tick(step)
            except:
                print("leaving early")
            result(model, step)
        try:
            main()
        finally:
            print("cleaning up")
    """
    plain, disturbed = unedited.assert_as_plain(tmp_path, text, {"4": "USR2"})
    assert disturbed.results == plain.results
    assert (disturbed.log.count("leaving early"), disturbed.log.count("cleaning up")) == (1, 2)


LIMITS = {
    "at the end of a while": """
        model, optimizer = network()
        done = 0
        while True:
            train(model, optimizer, torch.randn(4, 4))
            done += 1
            if done >= int(sys.argv[1]):
                break
        result(model)
    """,
    "at the start of a step": script("limit = int(sys.argv[1])", "if step == limit: break"),
    "by a return after an epoch": """
        def main(limit):
            model, optimizer = network()
            loader = batches()
            for epoch in range(99):
                for x in loader:
                    train(model, optimizer, x)
                if epoch + 1 >= limit:
                    return model
            return model
        result(main(int(sys.argv[1])))
    """,
}


@pytest.mark.parametrize("text", LIMITS.values(), ids=LIMITS)
def test_a_loop_that_was_left_goes_on_only_if_its_limit_is_raised(tmp_path, text):
    for limit in ("3", "3", "7"):
        plain = unedited.run(tmp_path / "plain", text, args=[limit])
        ported = unedited.run(tmp_path / "ported", text, {}, args=[limit])
        assert ported.results == plain.results, ported.log
        assert "middle of an iteration" not in ported.log


def test_a_return_that_a_restart_cannot_repeat_is_named(tmp_path):
    text = LIMITS["by a return after an epoch"].replace(
        "            return model\n        result", "        result"
    )
    assert unedited.run(tmp_path, text, {}, args=["3"]).status.exact
    again = unedited.run(tmp_path, text, {}, args=["3"])
    assert again.results == ["None"] and "whatever its `return`" in again.log and not again.status.exact


def test_a_break_in_the_middle_of_an_iteration_is_named_if_the_loop_goes_on(tmp_path):
    text = script(last="if step == int(sys.argv[1]): break\n        model[0].bias.data += 1")
    unedited.run(tmp_path, text, {}, args=["3"])
    ported = unedited.run(tmp_path, text, {}, args=["5"])
    assert ported.status.step == 6 and "middle of an iteration" in ported.log


@pytest.mark.parametrize("condition", ["random.random() < 0.3", "stopper()", "loss < 0.9"])
def test_early_stopping_stays_the_end(tmp_path, condition):
    before = "calls = []; stopper = lambda: calls.append(1) or len(calls) == 4"
    text = script(before, last=f"loss = 1 - step / 20\n        if {condition}: break").replace(
        "step)\n", "step, calls)\n"
    )
    plain = unedited.run(tmp_path / "plain", text)
    for word in ("one", "another"):
        assert unedited.run(tmp_path / "ported", text, {}, args=[word]).results == plain.results
