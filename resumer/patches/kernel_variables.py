"""Set the variables that make cuBLAS and NCCL repeat their results. Each is read once, often before `resumer.start`.

It never imports torch: a rank sets them ahead of the script's first line.
"""

from __future__ import annotations

import os

CUBLAS = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
_VALUES = {
    **CUBLAS,
    # The sums that an NVSwitch makes differ from run to run with some drivers. torch leaves them out only if its
    # deterministic mode is on when the process group is made.
    "NCCL_ALGO": "^NVLS,NVLSTree",
}
_added: dict[str, str] = {}


def add() -> None:
    """Set those that the user has not."""
    missing = {name: value for name, value in _VALUES.items() if name not in os.environ}
    os.environ.update(missing)
    _added.update(missing)


def withdraw() -> None:
    """Unset what `add` has set, unless the script has changed it since."""
    for name, value in _added.items():
        if os.environ.get(name) == value:
            del os.environ[name]
    _added.clear()
