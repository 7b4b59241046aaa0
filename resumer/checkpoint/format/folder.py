"""The old names, until their users are changed."""

from resumer.checkpoint.format.manifest import DiskFolder, Folder

__all__ = ["DiskFolder", "Folder"]
