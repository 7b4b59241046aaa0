"""The old names, until their users are changed."""

from resumer.checkpoint.memory_store import Generation, HeldFile

__all__ = ["Generation", "HeldFile"]
