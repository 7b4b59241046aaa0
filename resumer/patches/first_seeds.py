"""Seed the global generators ahead of the script's first line, so that one that sets no seed builds the same again."""

from __future__ import annotations

import hashlib
import os

from resumer.patches import after_import


def install(run_seed: int | None, rank: int) -> None:
    """Give this rank seeds of its own, as the system would have, but the same ones for the same `run_seed`."""
    source = os.urandom(8).hex() if run_seed is None else run_seed

    def seed_for(module: str) -> int:
        return int.from_bytes(hashlib.sha256(f"{source} {rank} {module}".encode()).digest()[:4], "little")

    after_import.install("random", lambda random: random.seed(seed_for("random")))
    after_import.install("numpy.random", lambda random: random.seed(seed_for("numpy")))
    after_import.install("torch", lambda torch: torch.manual_seed(seed_for("torch")))
