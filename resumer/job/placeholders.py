"""In `args` and `env`, `<run_dir>` and `<name>` stand for the run's own. They are filled in as the ranks start."""

from __future__ import annotations

import re
from pathlib import Path

PATTERN = re.compile("<(run_dir|name)>")


def fill(text: str, run_dir: Path, name: str) -> str:
    return PATTERN.sub(lambda match: name if match[1] == "name" else str(run_dir), text)
