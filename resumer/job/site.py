"""The old names, until their users are changed."""

from resumer.job.layers import seconds_between_queries

__all__ = ["seconds_between_queries"]
