"""What the edit of `port` calls. The first of these starts the run, and leaves the script's seeds alone."""

from resumer.integrations.ported import Enumerate as enumerate
from resumer.integrations.ported import (
    batches,
    epochs,
    epochs_while,
    followed,
    items,
    steps,
    steps_while,
    trainer,
)

__all__ = [
    "batches",
    "enumerate",
    "epochs",
    "epochs_while",
    "followed",
    "items",
    "steps",
    "steps_while",
    "trainer",
]
