"""Preemptible PyTorch training that ends bit for bit where an uninterrupted run would.

A script calls `resumer.start`, and loops through the `Run` that it returns: start with `training/run.py`. The command
begins in `cli/main.py`.
"""

from __future__ import annotations

import importlib

TYPE_CHECKING = False  # Importing `typing` would slow down every command and supervisor.
if TYPE_CHECKING:
    from resumer.errors import ResumerError
    from resumer.loading import load
    from resumer.training.run import Run
    from resumer.training.start import start

__all__ = ["ResumerError", "Run", "load", "start"]

_HOMES = {
    "ResumerError": "resumer.errors",
    "Run": "resumer.training.run",
    "load": "resumer.loading",
    "start": "resumer.training.start",
}


def __getattr__(name: str) -> object:
    """Import on first use, so that the command never pays for torch."""
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    if name in ("lightning", "ported", "transformers"):
        return importlib.import_module(f"resumer.{name}")
    raise AttributeError(f"module 'resumer' has no attribute {name!r}")
