"""The old names, until their users are changed."""

from resumer.checkpoint.format.rankfile import host_of, hosted

__all__ = ["host_of", "hosted"]
