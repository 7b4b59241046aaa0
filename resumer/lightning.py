"""Lightning: `Trainer(callbacks=[resumer.lightning.Resumer()])`."""

from resumer.integrations.lightning_callback import Resumer

__all__ = ["Resumer"]
