"""The old names, until their users are changed."""

from resumer.rundir.files import build_record as build
from resumer.rundir.files import read_record as read
from resumer.rundir.files import record_text as dumps
from resumer.rundir.files import write_record as write

__all__ = ["build", "dumps", "read", "write"]
