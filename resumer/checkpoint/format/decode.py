"""The old names, until their users are changed."""

from resumer.checkpoint.format.trees import Decoder

__all__ = ["Decoder"]
