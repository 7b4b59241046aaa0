"""Inject faults at random moments into real runs, and check that each run ends as its reference does."""

import sys
from collections import Counter

from campaign.faults import LAB_FAULTS, LOCAL_FAULTS, MEMORY_FAULTS, Injector
from campaign.victim import Victim


def campaign(folder, chance, faults, *, per_run, epochs, lab, memory):
    counts = Counter()
    tiers = Counter()
    runs = 0
    kinds = (LAB_FAULTS if lab else LOCAL_FAULTS) | (MEMORY_FAULTS if memory else {})
    reference = Victim(folder, "reference", epochs, lab=lab)
    reference.start()
    expected = reference.finish()
    while counts.total() < faults:
        runs += 1
        victim = Victim(folder, f"run-{runs}", epochs, lab=lab, spread=runs % 2 == 0, memory=memory)
        injector = Injector(victim, chance, kinds)
        goal = min(faults, counts.total() + per_run)
        victim.start(held=True)
        try:
            while counts.total() < goal and victim.active():
                for kind in injector.strike(goal - counts.total()):
                    counts[kind] += 1
                    print(f"{counts.total():4} {kind}", flush=True)
            if victim.finish() != expected:
                sys.exit(f"FAILED: {victim.run.path} differs from its reference.")
        finally:
            victim.stop()
        tiers.update(victim.tiers())
        print(
            f"{victim.run.path.name} is identical after {len(victim.run.attempt_numbers())} attempts.",
            flush=True,
        )
    print(f"\n{counts.total()} faults in {runs} runs: none differed, hung or left a process.")
    print(f"{tiers['memory']} attempts went on from memory, and {tiers['disk']} from disk.")
    return counts
