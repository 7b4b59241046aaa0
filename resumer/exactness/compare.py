"""Find the first place at which two traced runs differ, and say what that usually means."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable
from dataclasses import dataclass

from resumer.exactness.trace import STAGES, SUSPECTS, TracedStep
from resumer.rundir import files
from resumer.rundir.files import open_plain, parse_json
from resumer.rundir.layout import RunDir

_Place = tuple[int, str, str]
"""A rank, a stage and a name."""

_KEEP_IN_SIGHT = (
    "keep that state in a variable of the script, and do not name it under `ignore` or in run.ignore"
)
_AFTER_RESUME = {
    "batch": (
        "the data depends on something that is not restored, such as a counter or cache in the dataset",
        "pass the loader to run.batches, and make each sample depend only on its index and random draws",
    ),
    "random generator": (
        "something drew from this generator in the first attempt only, or again after the restart",
        "move one-time random draws, such as a lazy initialisation, before the loop",
    ),
    "local gradient": (
        "the loss uses something that is not restored, such as a file, a thread or an ignored variable",
        _KEEP_IN_SIGHT,
    ),
    "reduced gradient": (
        "the ranks' gradients are the same, but were combined differently: DDP's own reduction order is on, "
        "or a communication hook, scaler or clipping rule has state",
        "leave exact_reduction on in resumer.start, and keep any such state in a variable",
    ),
    "weights": (
        "the same gradients gave other weights: the optimizer, its learning rate or an average is not restored",
        _KEEP_IN_SIGHT,
    ),
    "optimizer state": (
        "the learning rate or another setting follows a schedule that is not restored",
        _KEEP_IN_SIGHT,
    ),
    "tracked state": (
        "the script changes this object by a value that is not restored",
        _KEEP_IN_SIGHT,
    ),
    "logged value": (
        "the value is computed from state that is not restored",
        _KEEP_IN_SIGHT,
    ),
}
_WITHOUT_RESUME = {
    "batch": (
        "the data depends on the clock, the order of files or an unseeded generator",
        "derive it from the index and the global random generators, and sort file lists",
    ),
    "random generator": (
        "it is seeded anew in each run, or drawn from at varying times",
        "give it a fixed seed",
    ),
    "local gradient": (
        "the model, the loss or data from outside run.batches depends on the clock or an unseeded generator, or a "
        "GPU kernel is not deterministic",
        "build the model and data after resumer.start, and on GPUs pass it deterministic=True",
    ),
    "reduced gradient": (
        "the backend adds in a varying order",
        "set `reduction: ordered` in the job file",
    ),
}
_OTHERWISE = (
    "it depends on the clock, or on something else outside the run",
    "compute it from the run alone",
)


@dataclass(frozen=True)
class Difference:
    """The first value that differs between two traces, with its likely cause."""

    step: int
    rank: int
    stage: str
    name: str
    size: float | None
    """The largest difference among the sampled elements, or else that of the sums."""
    cause: str
    fix: str


def read(run: RunDir) -> list[TracedStep]:
    """Return a trial's traced steps. A step that was done twice, around a kill, is there twice."""
    traced = []
    for number in run.attempt_numbers():
        for path in sorted(run.attempt(number).path.glob("trace-*.jsonl")):
            with open_plain(path) as file:
                traced += [
                    files.build_record(TracedStep, parse_json(line, path), path)
                    for line in file
                    if line.endswith(b"\n")
                ]
    return traced


def first_difference(
    reference: Iterable[TracedStep], other: Iterable[TracedStep], *, resumed: bool
) -> Difference | None:
    """Return the earliest difference by step, stage and rank. `resumed` says that `other` was interrupted."""
    expected = {(line.step, line.rank): line for line in reference}
    traced = sorted(other, key=lambda line: (line.step, line.rank))
    idle = _idle_generators(expected.values())
    idle_in_both = idle & _idle_generators(traced)
    differences = []
    suspects = []
    for line in traced:
        twin = expected.get((line.step, line.rank), TracedStep(0, 0, {}))
        for order, stage in enumerate(STAGES):
            value = _differs(twin, line, stage, idle_in_both)
            if value:
                differences.append((line.step, order, line.rank, *value))
        generator = _differs(twin, line, SUSPECTS, idle)
        if generator:
            suspects.append((line.step, line.rank, generator[0]))
    absent = expected.keys() - {(line.step, line.rank) for line in traced}
    differences += [(step, 0, rank, "batch", None) for step, rank in absent]
    if not differences:
        return None
    step, order, rank, name, size = min(differences, key=lambda difference: difference[:3])
    stage = STAGES[order]
    if stage in ("batch", "local gradient") and suspects and suspects[0][0] <= step:
        step, rank, name = suspects[0]
        cause = f"the script draws from {name}, which is not {'restored' if resumed else 'seeded'}"
        fix = "make it before the loop, and do not ignore it" if resumed else "give it a fixed seed"
        return Difference(step, rank, "random generator", name, None, cause, fix)
    cause, fix = _AFTER_RESUME[stage] if resumed else _WITHOUT_RESUME.get(stage, _OTHERWISE)
    return Difference(step, rank, stage, name, size, cause, fix)


def _idle_generators(traced: Iterable[TracedStep]) -> set[_Place]:
    """Return the generators that nothing draws from. Their states differ if they are not seeded, and cause nothing."""
    states = collections.defaultdict(set)
    for line in traced:
        for stage in ("random generator", SUSPECTS):
            for name, value in line.stages.get(stage, {}).items():
                states[line.rank, stage, name].add(value.digest)
    return {place for place, digests in states.items() if len(digests) == 1}


def _differs(
    twin: TracedStep, line: TracedStep, stage: str, left_out: set[_Place]
) -> tuple[str, float | None] | None:
    """Return the name of the first value of a stage that differs, and the size of the difference if that is known."""
    expected = twin.stages.get(stage, {})
    actual = line.stages.get(stage, {})
    for name in {**expected, **actual}:
        if (line.rank, stage, name) in left_out:
            continue
        one = expected.get(name)
        other = actual.get(name)
        if one is None or other is None:
            return name, None
        if one.digest != other.digest:
            gaps = [
                abs(a - b) for a, b in zip(one.samples, other.samples, strict=False) if not math.isnan(a - b)
            ]
            size = max(gaps, default=0.0) or abs(one.total - other.total)
            return name, size if size and math.isfinite(size) else None
    return None
