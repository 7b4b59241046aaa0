"""The old names, until their users are changed."""

from resumer.rundir.presence import lock_for_start as starting

__all__ = ["starting"]
