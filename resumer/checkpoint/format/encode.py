"""The old names, until their users are changed."""

from resumer.checkpoint.format.trees import (
    GENERATORS,
    LONG,
    PLAIN,
    Fallback,
    State,
    generator_state,
    set_generator_state,
)

__all__ = ["GENERATORS", "LONG", "PLAIN", "Fallback", "State", "generator_state", "set_generator_state"]
