"""Flags and deadlines belong to one attempt, and a loop that was left goes on once the script would stay."""

import re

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


@pytest.mark.long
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
@pytest.mark.long(from_case=2)
def test_a_deadline_does_not_pass_while_the_run_waits(tmp_path, text):
    unedited.assert_as_plain(tmp_path, text, {"4": "USR2"})


STAMPED = {
    "a variable": ("name = f'out/{time.time_ns()}'", "name"),
    "a part of the name": ("import uuid; stamp = uuid.uuid4().hex + '1'", "f'out/{stamp}'"),
    "a path in a dict": (
        "import pathlib; config = {'to': pathlib.Path('out', str(time.time_ns()))}",
        "config['to']",
    ),
}


@pytest.mark.parametrize("case", STAMPED)
@pytest.mark.long(from_case=1)
def test_a_log_that_is_named_by_the_time_stays_one_file(tmp_path, case):
    before, name = STAMPED[case]
    text = script(before, last=f"print(step, file=open({name}, 'a'))")
    plain, disturbed = unedited.both(tmp_path, text, {"4": "USR2", "7": "KILL"})
    assert (list(disturbed.files.values()), disturbed.status.exact) == (list(plain.files.values()), True)


@pytest.mark.long
def test_without_the_earlier_name_there_are_two(tmp_path):
    off = "from resumer.snapshot import output_names; output_names.put_back_texts = lambda *_: []"
    text = script(STAMPED["a variable"][0], last="print(step, file=open(name, 'a'))")
    assert len(unedited.both(tmp_path, text, {"4": "USR2"}, SABOTAGE=off)[1].files) == 2


def test_paths_in_a_temporary_folder_are_this_attempts(tmp_path):
    text = """
        model, optimizer = network()
        folder = tempfile.TemporaryDirectory()
        names = [f"{folder.name}/{number}.pt" for number in range(4)]
        many = [names[0]] * 3000
        for name in names:
            torch.save(torch.randn(2, 4), name)
        for epoch in range(3):
            random.shuffle(names)
            for i, name in enumerate(names):
                train(model, optimizer, torch.load(name) + torch.load(many[i]))
                tick(epoch, i)
        result(model, os.path.isdir(folder.name))
    """
    unedited.assert_as_plain(tmp_path, text, {"1.1": "USR2"})


def test_code_between_two_loops_reads_what_the_first_has_written(tmp_path):
    text = """
        model, optimizer = network()
        def fit(part):
            for step in range(6):
                train(model, optimizer, torch.randn(4, 4))
                step == 2 and torch.save(model.state_dict(), f"out/{part}.pt")
                tick(part, step)
        fit(0)
        model.load_state_dict(torch.load("out/0.pt"))
        fit(1)
        result(model)
    """
    plain, disturbed = unedited.both(tmp_path, text, {"1.3": "USR2"})
    assert disturbed.ends_as(plain)


UNSEEDED = """
import os, random, signal, socket, numpy, torch
with socket.socket() as free:
    free.bind(("127.0.0.1", 0))
    port = free.getsockname()[1]
drawn = torch.rand(()).item(), random.random(), numpy.random.rand()
print("drawn", *drawn)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(6):
    (model(torch.rand(2)) * sum(drawn) * bool(port)).sum().backward()
    optimizer.step()
    if step == 2 and os.environ["RESUMER_ATTEMPT"].endswith("2"):
        signal.raise_signal(signal.SIGUSR1)
"""


@pytest.mark.long
@pytest.mark.parametrize("restart", ["warm", "cold"])
def test_a_script_with_no_seed_and_a_free_port_sets_itself_up_the_same(project, restart):
    (project.folder / "train.py").write_text(UNSEEDED)
    project.job(script="train.py", port=True, procs_per_node=2, restart=restart).submit()
    logs = [path.read_text() for path in sorted(project.run.path.glob("attempts/*/rank-*.log"))]
    first, other_rank, *resumed = (re.search("drawn (.*)", log)[1].split() for log in logs)
    assert resumed == [first, other_rank] * 2 and set(first).isdisjoint(other_rank)
    assert (project.status()["exact"], project.status()["warnings"]) == (True, [])


@pytest.mark.long
def test_a_script_that_resumes_by_itself_does_not_draw_the_same_again(project):
    text = "import os, torch\nprint('drawn', torch.rand(()))\nassert not os.environ['RESUMER_ATTEMPT'].endswith('1')"
    (project.folder / "train.py").write_text(text)
    project.job(script="train.py", procs_per_node=1).submit()
    logs = [path.read_text() for path in project.run.path.glob("attempts/*/rank-*.log")]
    assert len({re.search("drawn tensor(.*)", log)[1] for log in logs}) == 2


OWN_TIME = """
import time, torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
began = time.time()
for step in range(3):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    while step == 1 and time.time() - began <= 4:
        time.sleep(0.1)
    elapsed = time.time() - began
    if elapsed > 4:
        break
"""


@pytest.mark.long
def test_a_script_whose_own_time_is_up_is_paused_and_goes_on_at_the_next_submit(project):
    (project.folder / "train.py").write_text(OWN_TIME)
    project.job(script="train.py", port=True, procs_per_node=1).submit(status=None)
    assert (project.status()["state"], project.status()["step"]) == ("paused", 2)
    project.submit()
    assert (project.status()["state"], project.status()["step"]) == ("completed", 3)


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
@pytest.mark.long(from_case=1)
def test_a_loop_that_was_left_goes_on_only_if_its_limit_is_raised(tmp_path, text):
    for limit in ("3", "3", "7"):
        plain = unedited.run(tmp_path / "plain", text, args=[limit])
        ported = unedited.run(tmp_path / "ported", text, {}, args=[limit])
        assert ported.results == plain.results, ported.log
        assert "middle of an iteration" not in ported.log


@pytest.mark.long
def test_a_return_that_a_restart_cannot_repeat_is_named(tmp_path):
    text = LIMITS["by a return after an epoch"].replace(
        "            return model\n        result", "        result"
    )
    assert unedited.run(tmp_path, text, {}, args=["3"]).status.exact
    again = unedited.run(tmp_path, text, {}, args=["3"])
    assert again.results == ["None"] and "whatever its `return`" in again.log and not again.status.exact


@pytest.mark.long
def test_a_break_in_the_middle_of_an_iteration_is_named_if_the_loop_goes_on(tmp_path):
    text = script(last="if step == int(sys.argv[1]): break\n        model[0].bias.data += 1")
    unedited.run(tmp_path, text, {}, args=["3"])
    ported = unedited.run(tmp_path, text, {}, args=["5"])
    assert ported.status.step == 6 and "middle of an iteration" in ported.log


@pytest.mark.parametrize("condition", ["random.random() < 0.3", "stopper()", "loss < 0.9"])
@pytest.mark.long
def test_early_stopping_stays_the_end(tmp_path, condition):
    before = "calls = []; stopper = lambda: calls.append(1) or len(calls) == 4"
    text = script(before, last=f"loss = 1 - step / 20\n        if {condition}: break").replace(
        "step)\n", "step, calls)\n"
    )
    plain = unedited.run(tmp_path / "plain", text)
    for word in ("one", "another"):
        assert unedited.run(tmp_path / "ported", text, {}, args=[word]).results == plain.results
