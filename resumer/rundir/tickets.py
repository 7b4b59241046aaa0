"""The old names, until their users are changed."""

from resumer.rundir.layout import is_older_ticket as is_older
from resumer.rundir.layout import new_ticket as new

__all__ = ["is_older", "new"]
