"""The loop, against a checkpointer that keeps its checkpoints in a list."""

import contextlib
import copy
import itertools
import sys
import types
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resumer.errors import InputError, Refused
from resumer.training.base.observer import Observers
from resumer.training.coordination.barrier import Meeting
from resumer.training.data.base import END, Source
from resumer.training.loop.iterators import OpenLoops
from resumer.training.loop.loop import Loop
from resumer.training.loop.outermost import Phase


class InMemory:
    """The tracked state is `trace`, a list of all that the script has done."""

    script_saw_stop = setup_may_differ = False

    def __init__(self, disk, stop_after):
        self.disk, self.stop_after, self.trace = disk, stop_after, []
        self.saved_position, self.pending = copy.deepcopy(disk.newest or (None, None))
        self.first_step = self.saved_position.step if self.saved_position else 0
        self.stepped = False

    def save(self, position):
        self.disk.newest = copy.deepcopy((position, self.trace))

    def complete(self):
        if self.pending is not None:
            self.trace[:], self.pending = self.pending, None

    def begin_pass(self, position, source, holds_saved):
        source.begin(None, position.iteration, None)
        return source

    def all_agree(self, is_true):
        return is_true

    def keep_loop_end(self, loop):
        self.disk.ends[loop] = self.disk.newest

    def restore_loop_end(self, loop):
        position, self.trace[:] = copy.deepcopy(self.disk.ends.get(loop, (None, self.trace)))
        return position

    def after_fetch(self, position, batch):
        if batch is END or position.step < self.stop_after:
            return True
        self.save(position)
        return False

    def begin_iteration(self, depth=None, may_hold_loops=None):
        self.stepped = False

    def leave_iteration(self):
        return self.stepped

    def finish(self, position, *, patient, explicit):
        self.save(position)
        return Meeting.MET

    def enter_outermost(self, position): ...
    def enter(self, position, source): ...
    def go_back_to_iteration(self, depth): ...
    def note_end(self, depth, number): ...
    def skip_inner_loop(self, position, number): ...
    def release_signals(self): ...
    def keep_live(self, frame, names): ...
    def note_setup(self): ...
    def loop_entered(self, position, resumed): ...
    def align(self, position): ...
    def before_fetch(self, position, source): ...
    def state_changed(self): ...
    def request(self, *, wait): ...
    def abandon(self): ...


class Letters(Source):
    """A loader, whose pass cannot be extended as a count can."""


def attempt(disk, stop_after=float("inf")):
    checkpointer = InMemory(disk, stop_after)
    return OpenLoops(Loop(checkpointer, checkpointer, mock.Mock(), Observers())), checkpointer


@pytest.fixture
def disk():
    return new_disk()


def new_disk():
    return types.SimpleNamespace(newest=None, ends={})


def source_of(program):
    """Real `for` statements, each on a line of its own."""
    lines = []

    def add(loop, indent):
        kind, length, break_at, inner_loops = loop
        name = f"item{len(indent)}"
        items = f"loops.one_pass({kind!r}, {'Source' if kind == 'steps' else 'Letters'}({length}))"
        if kind == "epochs":
            items = f"loops.epochs(range({length}))"
        lines.append(f"{indent}for number, {name} in enumerate({items}):")
        if inner_loops or kind in ("epochs", "items"):
            lines.append(f"{indent}    trace.append(({kind!r}, number, {name}))")
        else:
            lines.append(f"{indent}    step({len(lines)}, number, {name})")
        for inner in inner_loops:
            add(inner, indent + "    ")
        lines.append(f"{indent}    if {name} == {break_at}: break")

    for loop in program:
        add(loop, "")
        lines.append("between.append((len(trace), loops.loop.position.step))")
    body = "".join(f"    {line}\n" for line in lines)
    return (
        f"try:\n{body}finally:\n    if sys.exc_info()[1]: loops.loop.save(wait=False, handling_error=True)\n"
    )


def run_to_the_end(program, stops=(), errors=()):
    disk, stops, errors = new_disk(), sorted(stops), set(errors)
    for _ in range(len(stops) + len(errors) + 1):
        loops, checkpointer = attempt(disk, stops[0] if stops else float("inf"))

        def step(*what, loops=loops, checkpointer=checkpointer):
            checkpointer.trace.append("half a step")
            if loops.loop.position.step in errors:
                errors.remove(loops.loop.position.step)
                raise ValueError
            checkpointer.trace[-1], checkpointer.stepped = (loops.loop.position.step, *what), True

        names = {"loops": loops, "step": step, "trace": checkpointer.trace, "between": [], "Source": Source}
        names |= {"Letters": Letters, "__name__": "__main__", "sys": sys}
        try:
            exec(compile(source_of(program), "script.py", "exec"), names)
            assert loops.loop.phase is Phase.OUTSIDE and loops.loop.saved is None
            return checkpointer.trace, names["between"], disk.newest[0].step
        except SystemExit:
            assert loops.loop.phase is Phase.STOPPED
            stops.pop(0)
        except ValueError:
            assert loops.loop.phase is Phase.FAILED
        assert not disk.newest or "half a step" not in disk.newest[1]
    raise AssertionError("it never ended")


BREAKS = st.sampled_from([None, None, 0, 1, 2])
KINDS = st.sampled_from(["steps", "batches", "epochs", "items"])
LOOPS = st.recursive(
    st.tuples(KINDS, st.integers(0, 3), BREAKS, st.just([])),
    lambda inner: st.tuples(KINDS, st.integers(0, 3), BREAKS, st.lists(inner, min_size=1, max_size=3)),
    max_leaves=6,
)
STEPS = st.sets(st.integers(0, 12), max_size=4)


@settings(max_examples=250)
@given(st.lists(LOOPS, min_size=1, max_size=3), STEPS, STEPS)
def test_any_nesting_of_loops_and_breaks_ends_the_same_after_any_stops_and_errors(program, stops, errors):
    assert run_to_the_end(program, stops, errors) == run_to_the_end(program)


def test_a_break_saves_and_an_exception_does_not(disk):
    loops, _ = attempt(disk)
    with contextlib.suppress(KeyError):
        for _ in loops.one_pass("steps", Source(9)):
            raise KeyError
    assert (loops.loop.phase, disk.newest) == (Phase.FAILED, None)
    for _ in loops.one_pass("steps", Source(9)):
        break
    assert loops.loop.phase is Phase.OUTSIDE and disk.newest[0].finished


def test_a_break_after_an_exception_in_the_pass_is_no_clean_end(disk):
    loops, _ = attempt(disk)
    for _ in loops.epochs(range(3)):
        try:
            for _ in loops.one_pass("steps", Source(9)):
                raise KeyError
        except KeyError:
            break
    assert (loops.loop.phase, disk.newest) == (Phase.FAILED, None)


def test_a_loop_that_the_script_holds_can_be_taken_up_again(disk):
    loops, _ = attempt(disk)
    steps = loops.one_pass("steps", Source(5))
    for _ in steps:
        break
    assert (list(itertools.islice(steps, 2)), next(steps), list(steps)) == ([1, 2], 3, [4])
    assert disk.newest[0].step == 5


def test_nothing_follows_a_stop(disk):
    loops, _ = attempt(disk, stop_after=1)
    for _ in range(2):
        with pytest.raises(SystemExit):
            list(loops.one_pass("steps", Source(5)))
    assert (disk.newest[0].loop, disk.newest[0].step) == (0, 1)


def test_a_loop_inside_a_pass_that_keeps_its_own_position_is_refused(disk):
    loops, _ = attempt(disk)
    source = Source(1)
    source.can_hold_loops = False
    with pytest.raises(InputError, match="cannot hold other loops"):
        for _ in loops.one_pass("batches", source):
            list(loops.epochs(range(1)))


@pytest.mark.parametrize("kind", ["epochs", "steps"])
def test_two_loops_in_one_zip_are_refused(disk, kind):
    loops, _ = attempt(disk)
    both = [loops.epochs(range(3)) if kind == "epochs" else loops.one_pass(kind, Source(3)) for _ in range(2)]
    with pytest.raises(InputError, match=r"run\.stream"):
        list(zip(*both, strict=True))


def test_a_script_that_lost_the_saved_pass_is_refused(disk):
    def train(loops, passes):
        for _ in loops.epochs(range(2)):
            for _ in range(passes):
                list(loops.one_pass("steps", Source(2)))

    with pytest.raises(SystemExit):
        train(attempt(disk, stop_after=3)[0], 2)
    with pytest.raises(Refused, match="inside loop 2 of epoch 0"):
        train(attempt(disk)[0], 1)
