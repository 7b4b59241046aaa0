"""The old names, until their users are changed."""

from resumer.checkpoint.writer import first_not_finite

__all__ = ["first_not_finite"]
