"""Transformers: `resumer.transformers.attach(trainer)`."""

from resumer.integrations.transformers_trainer import attach

__all__ = ["attach"]
