"""Plant divergences among kills and stops, and check that each is classed rightly."""

import itertools
import json
import sys
import time
from collections import Counter

from campaign.faults import Injector
from campaign.victim import Victim

from resumer.rundir import rollbacks
from resumer.rundir.rollbacks import Fault, Result

EPOCHS = 12
STEPS = 25 * EPOCHS
APART = 14
"""Steps between two faults, so that each has a rollback of its own."""
RUNS = {"passing": 20, "poisoned batch": 9, "NaN for ever": 1}
"""The kinds of run, in turn, with the number of faults in each."""
DISTURBANCES = ["kill of a rank", "stop signal to a rank"]


def plan(kind, count, chance):
    places = sorted(chance.sample(range(APART, STEPS - 4, APART), count))
    kinds = ["NaN once", "flipped bit"] if kind == "passing" else [kind]
    return {place + chance.randrange(3): [chance.choice(kinds), chance.randrange(3)] for place in places}


def is_classed_rightly(step, kind, rank, record):
    found = [each for each in record.rollbacks if each.back_to < step <= each.noticed_at]
    results = [each.result for each in found]
    if kind == "flipped bit":
        return [(each.fault, each.rank, each.result) for each in found] == [
            (Fault.REPLICAS, rank, Result.PASSED)
        ]
    if any(each.fault != Fault.NOT_FINITE for each in found):
        return False
    if kind == "NaN once":
        return results == [Result.PASSED]
    last = Result.SKIPPED if kind == "poisoned batch" else Result.STOPPED
    return results == [Result.REPEATED, last] and found[-1].step == step


def one_run(victim, kind, planned, chance, expected):
    """Returns the kills and stops."""
    injector = Injector(victim, chance, {})
    counts = Counter()
    victim.start(held=True)
    try:
        for step in planned:
            victim.wait_for(
                lambda step=step: victim.step() > step - APART or not victim.active(), f"step {step}"
            )
            time.sleep(chance.uniform(0, 1.5))
            disturbance = chance.choice(DISTURBANCES)
            counts[disturbance] += victim.training() and injector.inject(disturbance)
        if kind == "NaN for ever":
            victim.brake.unlink()
            victim.wait_for(lambda: victim.submit.poll() is not None, "its failure")
        elif victim.finish() != expected and kind == "passing":
            sys.exit(f"FAILED: {victim.run.path} differs from its reference.")
    finally:
        victim.stop()
    record = rollbacks.read(victim.run)
    wrong = [step for step, fault in planned.items() if not is_classed_rightly(step, *fault, record)]
    skipped = sorted(planned) if kind == "poisoned batch" else []
    if wrong or record.skipped != skipped or bool(victim.submit.returncode) != (kind == "NaN for ever"):
        sys.exit(f"FAILED: {victim.run.path} has classed steps {wrong} wrongly, of {planned}.")
    return counts


def campaign(folder, chance, faults):
    reference = Victim(folder, "reference", EPOCHS, lab=False)
    reference.start()
    expected = reference.finish()
    planted = Counter()
    others = Counter()
    for number, (kind, count) in enumerate(itertools.cycle(RUNS.items()), 1):
        if planted.total() == faults:
            print(f"\n{faults} divergences in {number - 1} runs: each was classed rightly.")
            return planted + others
        planned = plan(kind, min(count, faults - planted.total()), chance)
        more = "on_divergence: skip\n" if kind == "poisoned batch" else ""
        more += f"env.PLANNED: '{json.dumps(planned)}'\n"
        others += one_run(
            Victim(folder, f"run-{number}", EPOCHS, lab=False, more=more), kind, planned, chance, expected
        )
        planted.update(kind for kind, _ in planned.values())
        print(f"{planted.total():4} after run-{number}", flush=True)
