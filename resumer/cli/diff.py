"""`resumer diff`: find the step at which two runs part, replay it in both, and list how their inputs differ."""

from __future__ import annotations

import contextlib
import filecmp
import itertools
import json
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass

from resumer.checkpoint import check
from resumer.checkpoint.format.manifest import DiskFolder
from resumer.checkpoint.format.rankfile import RankFile
from resumer.cli import replay
from resumer.control import submit
from resumer.control.find import find_run
from resumer.errors import Damaged, InputError, ResumerError
from resumer.exactness import fingerprints
from resumer.exactness.trace import Event, Replay
from resumer.job import document, layers
from resumer.job.document import YamlNode
from resumer.reports.text import aside, say
from resumer.rundir import copies
from resumer.rundir.layout import RunDir, read_lines
from resumer.schedulers.local import salloc_for

WINDOW = 8
"""The log has only a sample of the weights, so a difference may be so many steps older than its first sign."""


def diff_command(arguments: Namespace) -> int:
    """Find where two runs part. The exit status is 1 if they do."""
    runs = find_run(arguments.run), find_run(arguments.other)
    parting = _by_fingerprints(*runs) or _by_other_records(*runs)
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
    differences = list(_inputs_that_differ(*runs))
    say("\n  ".join(["These inputs differ:" if differences else "Their inputs are the same.", *differences]))
    if parting.step is None:
        return 0
    origins = filter(None, (run.identity().forked_from for run in runs))  # A fork has no earlier steps.
    plan = Replay(parting.step, traced_from=max([parting.same_until, *(fork.step for fork in origins)]) + 1)
    traces = []
    for run in runs:
        aside(replay.describe(run, plan.step, plan.traced_from))
        traces.append(_trace(run, plan))
    cause = _first_cause(*traces)
    if cause:
        step, _, rank, (stage, name, _) = cause
        say(f"They part at step {step}, on rank {rank}. {stage.capitalize()}: {name}")
    else:
        say(
            "The replays do not differ. So one run has met a passing fault, or an input that has changed since."
        )
    return 1


@dataclass(frozen=True)
class Parting:
    """What the runs' records show. They are the same up to `same_until`, as far as can be told."""

    same_until: int
    step: int | None = None
    ranks: tuple[int, ...] = ()
    evidence: str = ""


def _by_fingerprints(one: RunDir, other: RunDir) -> Parting | None:
    count = min(replay.last_training(run).processes for run in (one, other))
    firsts = []
    last = 0
    for rank in range(count):
        ours = fingerprints.of_run(one, rank)
        theirs = fingerprints.of_run(other, rank)
        common = sorted(ours.keys() & theirs.keys())
        last = max([last, *common[-1:]])
        step = next((step for step in common if ours[step] != theirs[step]), None)
        if step:
            firsts.append(
                (step, "the batch" if ours[step].batch != theirs[step].batch else "the weights", rank)
            )
    if not firsts:
        return Parting(last, evidence="their fingerprints") if last else None
    step, what, _ = min(firsts)
    ranks = tuple(rank for *sign, rank in firsts if sign == [step, what])
    return Parting(max(0, step - WINDOW), step, ranks, what)


def _by_other_records(one: RunDir, other: RunDir) -> Parting:
    signs = [*_logged_values(one, other), *_checkpoints(one, other)]
    first = min(((step, what) for step, what, is_same in signs if not is_same), default=None)
    if first is None:
        return Parting(
            max((step for step, *_ in signs), default=0), evidence="their checkpoints and logged values"
        )
    same = max((step for step, *_ in signs if step < first[0]), default=0)
    return Parting(max(0, same - WINDOW), first[0], evidence=first[1])


def _logged_values(one: RunDir, other: RunDir) -> Iterator[tuple[int, str, bool]]:
    """Yield the step, the name and whether the value is the same. One that never is, as a timing, is left out."""
    theirs = {record.get("step"): record for record in read_lines(other.metrics)}
    signs = []
    for record in read_lines(one.metrics):
        twin = theirs.get(record.get("step"), {})
        signs += [
            (record["step"], name, record[name] == twin[name])
            for name in record.keys() & twin.keys() - {"step"}
        ]
    telling = {name for _, name, is_same in signs if is_same}
    for step, name, is_same in signs:
        if name in telling or not telling:
            yield step, f"the logged {name}", is_same


def _checkpoints(one: RunDir, other: RunDir) -> Iterator[tuple[int, str, bool]]:
    theirs = {folder.step: folder for folder in check.candidates(other.checkpoints)}
    for folder in check.candidates(one.checkpoints):
        with contextlib.suppress(Damaged, OSError, KeyError):
            yield folder.step, "the checkpoint", _checksums(theirs[folder.step]) == _checksums(folder)


def _checksums(folder: DiskFolder) -> set[tuple[str, int]]:
    """Return those of the named tensors. Names with a dot in front are resumer's own, and hold times and paths."""
    blocks = (block for entry in folder.manifest().files for block in RankFile(folder, entry).all_blocks())
    return {(block.entry, block.checksum) for block in blocks if "/." not in "/" + block.entry.lstrip("@")}


def _trace(run: RunDir, plan: Replay) -> dict[tuple[int, int], list[Event]]:
    """Replay some steps, and return what happens in each, by step and rank."""
    with replay.prepared(run, plan) as job:
        lead = submit.start_here(job, salloc_for(job)).lead
        assert lead is not None
        lead.wait()
        scratch = RunDir(job.run_dir)
        events = {}
        for path in scratch.path.glob("attempts/*/events-*.jsonl"):
            for step, happened in map(json.loads, path.read_text().splitlines()):
                events[step, int(path.stem.partition("-")[2])] = [Event(*event) for event in happened]
        last = scratch.last_record()
        if not events:
            raise ResumerError(f"{run.path} could not be replayed: {last and last.error}")
        again = fingerprints.of_run(scratch, 0)
        then = fingerprints.of_run(run, 0)
        other = min((step for step in again.keys() & then.keys() if again[step] != then[step]), default=None)
        if other:
            aside(
                f"warning: from step {other} on, the replay of {run.identity().name} differs from that run itself."
            )
        return events


def _first_cause(
    one: dict[tuple[int, int], list[Event]], other: dict[tuple[int, int], list[Event]]
) -> tuple[int, int, int, Event] | None:
    """Return the earliest event that differs, after its step, its place in that step, and its rank.

    Within a step, every rank's events come in the same order.
    """
    causes = []
    for step, rank in one.keys() & other.keys():
        pairs = enumerate(itertools.zip_longest(one[step, rank], other[step, rank]))
        for index, (ours, theirs) in pairs:
            if ours != theirs:
                causes.append((step, index, rank, ours or theirs))
                break
    return min(causes, default=None)


def _inputs_that_differ(one: RunDir, other: RunDir) -> Iterator[str]:
    names = {path.relative_to(run.code) for run in (one, other) for path in copies.files_in(run.code)}
    for name in sorted(names):
        if not ((one.code / name).is_file() and (other.code / name).is_file()):
            yield f"code: only one of them has {name}"
        elif not filecmp.cmp(one.code / name, other.code / name, shallow=False):
            yield f"code: {name}"
    ours = _settings(one)
    theirs = _settings(other)
    for key in sorted(ours.keys() | theirs.keys()):
        if ours.get(key) != theirs.get(key):
            yield f"{key}: {ours.get(key, 'not set')} | {theirs.get(key, 'not set')}"


def _settings(run: RunDir) -> dict[str, object]:
    """Return the job's keys, and what the newest checkpoint says of the ranks' software and hardware."""
    flat = layers.flatten(document.read(run.job_file)) if run.job_file.exists() else {}
    settings = {key: _plain(node) for key, node in flat.items() if key not in ("name", "run_dir")}
    newest = check.newest_manifest(run.checkpoints)
    if newest:
        settings |= newest.started_with
        settings |= {key: ", ".join(value for value, _ in runs) for key, runs in newest.platform.items()}
    return settings


def _plain(node: YamlNode) -> object:
    return list(map(_plain, node.value)) if isinstance(node.value, list) else node.value
