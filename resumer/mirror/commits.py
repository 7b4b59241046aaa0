"""The old names, until their users are changed."""

from resumer.mirror.contents import places

__all__ = ["places"]
