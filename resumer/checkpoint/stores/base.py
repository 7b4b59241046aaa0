"""The old names, until their users are changed."""

from resumer.errors import Superseded

__all__ = ["Superseded"]
