"""What a rank does ahead of the script's first line, so that each attempt begins alike: seeds, variables and ports.

It never imports torch: the script does that.
"""

from __future__ import annotations

import hashlib
import os
import socket
from typing import Any

from resumer.patches import base

CUBLAS = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
_KERNEL_VARIABLES = {
    **CUBLAS,
    # The sums that an NVSwitch makes differ from run to run with some drivers. torch leaves them out only if its
    # deterministic mode is on when the process group is made.
    "NCCL_ALGO": "^NVLS,NVLSTree",
}
_added_variables: dict[str, str] = {}
_given_ports: set[int] = set()


def seed_generators(run_seed: int | None, rank: int) -> None:
    """Give this rank seeds of its own, as the system would have, but the same ones for the same `run_seed`.

    So a script that sets no seed builds the same again.
    """
    source = os.urandom(8).hex() if run_seed is None else run_seed

    def seed_for(module: str) -> int:
        return int.from_bytes(hashlib.sha256(f"{source} {rank} {module}".encode()).digest()[:4], "little")

    base.after_import("random", lambda random: random.seed(seed_for("random")))
    base.after_import("numpy.random", lambda random: random.seed(seed_for("numpy")))
    base.after_import("torch", lambda torch: torch.manual_seed(seed_for("torch")))


def add_kernel_variables() -> None:
    """Set the variables that make cuBLAS and NCCL repeat their results, unless the user has. Each is read only once."""
    missing = {name: value for name, value in _KERNEL_VARIABLES.items() if name not in os.environ}
    os.environ.update(missing)
    _added_variables.update(missing)


def withdraw_kernel_variables() -> None:
    """Unset what `add_kernel_variables` has set, unless the script has changed it since."""
    for name, value in _added_variables.items():
        if os.environ.get(name) == value:
            del os.environ[name]
    _added_variables.clear()


def watch_ports() -> None:
    """Note the free ports that the script finds by `getsockname`. Another attempt gets others, which is no change."""
    plain = socket.socket.getsockname

    def getsockname(self: socket.socket) -> Any:
        address = plain(self)
        if self.family in (socket.AF_INET, socket.AF_INET6):
            _given_ports.add(address[1])
        return address

    socket.socket.getsockname = getsockname  # type: ignore[method-assign, assignment]


def ports_of_this_attempt() -> set[int]:
    """Return the ports that were noted, and the one at which the ranks meet."""
    meeting = os.environ.get("MASTER_PORT", "")
    return _given_ports | {int(meeting)} if meeting.isdigit() else set(_given_ports)
