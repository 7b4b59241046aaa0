"""Choose, from the loops around a step, those that resumer holds. No name of the program's is looked at."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from resumer.cpython import frames
from resumer.porting import edit, stacks
from resumer.porting.source import Statement
from resumer.porting.stacks import Stack
from resumer.rundir.loops import Role


@dataclass
class Seen:
    """Where the program has done each of these things."""

    made_optimizer: set[Stack] = field(default_factory=set)
    took_batch: set[Stack] = field(default_factory=set)
    ran_forward: set[Stack] = field(default_factory=set)
    ran_backward: set[Stack] = field(default_factory=set)


def choose(step: Stack, seen: Seen, passed_over: Collection[Statement]) -> dict[Statement, Role]:
    """Return the loops to hold, outermost first. The iterations of the last one are the steps.

    That is the innermost loop that takes batches from a loader. With no loader, it is the one that holds the whole
    step: a loop that only updates on what the loop around it has computed, as PPO's epochs do, is part of a step.
    """
    builders = _loops_around(seen.made_optimizer)
    nest = []
    for loop in stacks.loops_in(step):
        is_launchers = loop in builders and frames.is_library_file(loop.path)  # as in Fire or Optuna
        if not edit.is_possible(loop):
            break
        if not is_launchers and loop not in passed_over:
            nest.append(loop)
    with_backward = _loops_around(seen.ran_backward)
    while with_backward and nest and nest[-1] not in with_backward:  # as in a loop over several optimizers
        nest.pop()
    if not nest:
        return {}

    takers = {_taker(stack, nest) for stack in seen.took_batch}
    validations = {loop for stack in seen.took_batch for loop in stacks.heads_in(stack)}.difference(nest)
    around_forward = (stacks.loops_in(stack) for stack in seen.ran_forward)
    runners = {_innermost(loops, nest) for loops in around_forward if validations.isdisjoint(loops)}
    of_batches = [loop for loop in reversed(nest) if loop in takers]
    whole_steps = [loop for loop in nest if loop in runners and loop not in builders]
    last = (of_batches or whole_steps or nest[-1:])[0]
    roles: dict[Statement, Role] = dict.fromkeys(nest[: nest.index(last)], "epochs")
    is_over_loader = any(last in stacks.heads_in(stack) for stack in seen.took_batch)
    return roles | {last: "batches" if is_over_loader else "steps"}


def _loops_around(events: Collection[Stack]) -> set[Statement]:
    return {loop for stack in events for loop in stacks.loops_in(stack)}


def _taker(stack: Stack, nest: list[Statement]) -> Statement | None:
    """Return the loop of the nest that a batch was for. It is none if another loop took it, as a validation does."""
    heads = stacks.heads_in(stack)
    return _innermost(heads[:1] or stacks.loops_in(stack), nest)


def _innermost(loops: list[Statement], nest: list[Statement]) -> Statement | None:
    return next((loop for loop in reversed(loops) if loop in nest), None)
