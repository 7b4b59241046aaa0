"""Make a Lightning fit resumable, through a callback.

Start with `callback.py`. All private names of Lightning that resumer uses are in this package.
"""

from typing import Any

from resumer.training import extensions


@extensions.inner_optimizer.register
def _inner_optimizer(target: Any) -> Any:
    return target.optimizer if extensions.is_a(target, "LightningOptimizer") else None
