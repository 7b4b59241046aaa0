"""What the checks have found about a run's exactness, and the verdict that follows from it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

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
    """Return whether the run is exact. None if that is not known."""
    kinds = {finding.kind for finding in findings}
    if Found.DIFFERS in kinds:
        return False
    if step == 0 or kinds & {*DOUBTS, Found.CHANGED} or lacks_proof(findings):
        return None
    return True


def lacks_proof(findings: Iterable[Finding]) -> bool:
    kinds = {finding.kind for finding in findings}
    return Found.RESUMED in kinds and not kinds & {Found.PROVED, Found.DIFFERS}


def texts(findings: Iterable[Finding], *kinds: Found) -> list[str]:
    return [finding.text for finding in findings if finding.kind in kinds]
