"""What the edit of `port: true` calls. The first of these starts the run, and leaves the script's seeds alone."""

from resumer.integrations.ported import batches, epochs, epochs_while, items, steps, steps_while, trainer

__all__ = ["batches", "epochs", "epochs_while", "items", "steps", "steps_while", "trainer"]
