"""What the lead does about a look: record the loops that it has found, and take back what it has written."""

from __future__ import annotations

import json
from dataclasses import replace

from resumer.attempts.decide import Ending, EndingKind
from resumer.exactness.trace import ENV_PROBE
from resumer.files import look
from resumer.job.spec import Job
from resumer.log import log
from resumer.porting.port import ENV_ONLY_LOOK
from resumer.rundir import files, loops
from resumer.rundir.layout import RunDir


def record(job: Job, run: RunDir, ending: Ending) -> Ending:
    """Record the loops that a rank has reported. Return the ending without them."""
    found = files.build_record(loops.Loops, json.loads(ending.error or ""), "a rank's report of its loops")
    known = loops.read(run.path)
    loops.write(run.path, replace(found, program=found.program or (known.program if known else None)))
    if found.nests:
        log.info(f"found the training loops: {', '.join(map(str, found.nests[-1]))}")
    elif not found.trainer and not found.program:
        log.info("the code no longer has a loop that was recorded, so the loops are looked for again")
    return replace(ending, kind=EndingKind.FINISHED if ENV_ONLY_LOOK in job.env else ending.kind, error=None)


def undo(job: Job, run: RunDir) -> None:
    """Take back the writes of any look that is over. Raises Refused if that fails."""
    for number in reversed(run.attempt_numbers()):
        outcome = look.undo(run, run.attempt(number), is_trial=ENV_PROBE in job.env)
        if outcome is None:
            continue
        if outcome.displaced:
            log.info(
                f"took back what the script wrote before its training began. Those files are in {outcome.folder}\n"
                "To keep a cache that takes long to build, name its path under `ignore`."
            )
        for path in outcome.left_alone:
            log.warning(f"what the look wrote to {path} stays: another has changed it, or it was not kept.")
