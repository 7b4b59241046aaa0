"""The old names, until their users are changed."""

from resumer.attempts.decide import NEVER_IN_A_LOOP, NEVER_RESTORED, Ending, EndingKind

__all__ = ["NEVER_IN_A_LOOP", "NEVER_RESTORED", "Ending", "EndingKind"]
