"""The old names, until their users are changed."""

from resumer.checkpoint.directory_store import DirectoryStore

__all__ = ["DirectoryStore"]
