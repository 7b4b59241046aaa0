"""The old names, until their users are changed."""

from resumer.checkpoint.write_out import MemoryKeeper as Keeper
from resumer.checkpoint.write_out import tidy

__all__ = ["Keeper", "tidy"]
