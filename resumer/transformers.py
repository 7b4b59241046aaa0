"""Transformers: `resumer.transformers.attach(trainer)`."""

from resumer.integrations.transformers import attach

__all__ = ["attach"]
