"""The old names, until their users are changed."""

from resumer.checkpoint.memory_store import MemoryStore

__all__ = ["MemoryStore"]
