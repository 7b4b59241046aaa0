"""Go back to a step: `resumer debug` and `diff`."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import replace

from resumer.cli import foreground
from resumer.cli.output import aside, say
from resumer.control import diff, replay
from resumer.control.find import find_run
from resumer.errors import InputError
from resumer.exactness.trace import Replay
from resumer.rundir import terminal
from resumer.rundir.layout import RunDir


def debug_command(arguments: Namespace) -> int:
    """Replay a run up to a step, and open the debugger there."""
    run = find_run(arguments.run)
    if arguments.step is not None and arguments.step < 1:
        raise InputError("--step counts from 1.")
    plan = Replay(arguments.step, debug_rank=0) if arguments.step else replay.plan_for_failure(run)
    if arguments.rank is not None:
        plan = replace(plan, debug_rank=arguments.rank)
    with replay.prepared(run, plan, refresh_code=arguments.refresh_code) as job:
        aside(replay.describe(run, plan.step))
        is_interrupted = foreground.run(job, is_replay=True)
        scratch = RunDir(job.run_dir)
        if is_interrupted or any(terminal.is_claimed(scratch.attempt(n)) for n in scratch.attempt_numbers()):
            return 0
        last = scratch.last_record()
        aside(
            f"error: the replay ended before the debugger could open. {(last and last.error) or ''}".strip()
        )
        return 1


def diff_command(arguments: Namespace) -> int:
    """Find where two runs part. The exit status is 1 if they do."""
    runs = find_run(arguments.run), find_run(arguments.other)
    parting = diff.find_parting(*runs)
    if parting.step is None and not parting.same_until:
        raise InputError("these runs have no fingerprint, checkpoint or logged value of the same step.")
    if parting.step is None:
        say(f"The runs are the same up to step {parting.same_until}, by {parting.evidence}.")
    else:
        where = ""
        if parting.ranks:
            noun = "ranks" if len(parting.ranks) > 1 else "rank"
            where = f", on {noun} {', '.join(map(str, parting.ranks))}"
        say(f"Their records first differ at step {parting.step}{where}: {parting.evidence}.")
    differences = list(diff.inputs_that_differ(*runs))
    say("\n  ".join(["These inputs differ:" if differences else "Their inputs are the same.", *differences]))
    if parting.step is None:
        return 0
    plan = diff.plan_for(runs, parting.step, parting.same_until)
    traces = []
    for run in runs:
        aside(replay.describe(run, plan.step, plan.traced_from))
        traces.append(diff.trace(run, plan, aside))
    cause = diff.first_cause(*traces)
    if cause:
        stage, name, _ = cause.event
        say(f"They part at step {cause.step}, on rank {cause.rank}. {stage.capitalize()}: {name}")
    else:
        say(
            "The replays do not differ. So one run has met a passing fault, or an input that has changed since."
        )
    return 1
