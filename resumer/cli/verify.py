"""`resumer verify`: check that a job resumes exactly."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from resumer.cli.output import aside, print_json, say
from resumer.control import verify as verifying
from resumer.job.load import load

_HEADLINES = {
    "resume_differs": "The resume differs.",
    "not_deterministic": "This job is not deterministic even uninterrupted.",
}

_HOW = {"crashed": "killed", "preempted": "stopped", "paused": "stopped and resized"}


def main(arguments: Namespace) -> int:
    file = load(Path(arguments.job), arguments.set)
    verdict = verifying.verify(file, arguments.steps, local=arguments.local, tell=aside)
    identical = verdict.result == "identical"
    if arguments.json:
        print_json({"identical": identical, **vars(verdict)})
        return int(not identical)
    if found := verdict.difference:
        say(f"{_HEADLINES[verdict.result]} It first does at step {found.step}, on rank {found.rank}.")
        say(f"  stage  {found.stage}: {found.name}")
        if found.size is not None:
            say(f"  size   {found.size:.3g}")
        say(f"  cause  {found.cause}\n  fix    {found.fix}")
    elif not identical:
        say(f"These {verdict.steps} steps gave the same bits, but a longer run may not.")
    else:
        how = ", ".join(
            f"{_HOW.get(str(i['reason']), i['reason'])} at step {i['step']}" for i in verdict.interruptions
        )
        say(f"identical: {verdict.steps} steps on {verdict.world_size} ranks; {how}.")
    for text in verdict.unrestored:
        say(f"not restored: {text}")
    if timing := verdict.step_seconds:
        say(
            f"a step takes {timing.deterministic * 1000:.3g} ms with deterministic kernels, "
            f"and {timing.otherwise * 1000:.3g} ms without."
        )
    for note in verdict.notes:
        say(f"note: {note}")
    return int(not identical)
