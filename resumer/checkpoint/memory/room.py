"""The old names, until their users are changed."""

from resumer.checkpoint.memory_store import free_bytes as least

__all__ = ["least"]
