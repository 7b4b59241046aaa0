"""In `args` and `env`, `<run_dir>` and `<name>` stand for the run's own, and in `args` `<env.NAME>` for a variable.

They are filled in as the ranks start.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from resumer.errors import InputError

PATTERN = re.compile("<(run_dir|name)>")
VARIABLE = re.compile(r"<env\.([A-Za-z_]\w*)>")


def fill(text: str, run_dir: Path, name: str) -> str:
    return PATTERN.sub(lambda match: name if match[1] == "name" else str(run_dir), text)


def fill_argument(text: str, run_dir: Path, name: str, env: Mapping[str, str]) -> str:
    def value(match: re.Match[str]) -> str:
        if match[1]:
            return fill(match[0], run_dir, name)
        if match[2] not in env:
            raise InputError(f"args has {match[0]}, but {match[2]} is not set on the node. Set it under env.")
        return env[match[2]]

    return re.sub(f"{PATTERN.pattern}|{VARIABLE.pattern}", value, text)
