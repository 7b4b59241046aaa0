"""What the checks have found about a run's exactness, and the verdict that follows from it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from resumer.rundir.enums import Text


class Found(Text):
    """The kinds of finding."""

    DIFFERS = "differs"
    """There is evidence that the run differs from an uninterrupted one."""
    UNRESTORED = "unrestored"
    """A resume did not bring something back."""
    UNSEEN = "unseen"
    """The loop uses state that no checkpoint can hold."""
    UNCHECKED = "unchecked"
    """A check could not be made."""
    NOT_REPEATABLE = "not_repeatable"
    """The kernels do not give the same results twice."""
    CHANGED = "changed"
    """The code, files, arguments or variables are not those of the attempt before."""
    RESUMED = "resumed"
    """The run has trained on after a restore, so it needs a proof."""
    PROVED = "proved"
    """A step that two attempts both made gave the same bits on every rank."""


DOUBTS = (Found.UNRESTORED, Found.UNSEEN, Found.UNCHECKED, Found.NOT_REPEATABLE)
NO_PROOF = (
    "no step was made both before and after an interruption, so there is no proof. "
    "A stop makes such a step if `prove` is on, time allows, and the step starts no other program."
)


@dataclass(frozen=True)
class Finding:
    kind: Found
    text: str = ""
    name: str = ""
    """The script's object that it is about, as `ignore` takes it."""


def verdict(findings: Iterable[Finding], step: int) -> bool | None:
    """Whether the run is exact. None if that is not known."""
    kinds = {each.kind for each in findings}
    if Found.DIFFERS in kinds:
        return False
    if step == 0 or kinds & {*DOUBTS, Found.CHANGED} or lacks_proof(findings):
        return None
    return True


def lacks_proof(findings: Iterable[Finding]) -> bool:
    kinds = {each.kind for each in findings}
    return Found.RESUMED in kinds and not kinds & {Found.PROVED, Found.DIFFERS}


def texts(findings: Iterable[Finding], *kinds: Found) -> list[str]:
    return [each.text for each in findings if each.kind in kinds]


def migrated(record: Any, attempt: object) -> Any:
    """Bring a manifest or progress record of this attempt up to date."""
    if not isinstance(record, dict):
        return record
    if "findings" not in record:  # Up to format 2 they had three lists of sentences.
        kinds = {"inexact": Found.DIFFERS, "unrestored": Found.UNRESTORED, "changes": Found.CHANGED}
        lists = ((kind, record[key]) for key, kind in kinds.items() if isinstance(record.get(key), list))
        listed = [{"kind": kind.value, "text": text} for kind, texts in lists for text in texts]
        record = {**record, "findings": listed}
    # With no counts, each earlier attempt may have ended in a resume, and one proof is known at most.
    if "resumes" not in record and isinstance(attempt, int) and _lists(record, Found.RESUMED):
        record = {
            **record,
            "resumes": max(1, attempt - 1),
            "proved_resumes": int(_lists(record, Found.PROVED)),
        }
    return record


def _lists(record: dict[str, Any], kind: Found) -> bool:
    listed = record["findings"]
    return isinstance(listed, list) and {"kind": kind.value, "text": "", "name": ""} in listed
