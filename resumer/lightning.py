"""Lightning: `Trainer(callbacks=[resumer.lightning.Resumer()])`."""

from resumer.integrations.lightning.callback import Resumer

__all__ = ["Resumer"]
