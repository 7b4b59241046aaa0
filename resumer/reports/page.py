"""The old names, until their users are changed."""

from resumer.reports.timeline import page

__all__ = ["page"]
