"""Fill in the placeholders and the shell variables in a job's text.

In `args` and `env`, `<run_dir>` and `<name>` stand for the run's own, and in `args` `<env.NAME>` for a variable. They
are filled in as the ranks start. Shell variables are `$NAME`, `${NAME}` and `${NAME:-default}`. `$$` is a dollar sign.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from resumer.errors import InputError

PATTERN = re.compile("<(run_dir|name)>")
VARIABLE = re.compile(r"<env\.([A-Za-z_]\w*)>")
_REFERENCE = re.compile(r"\$(?:\$|([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(?::-([^}]*))?\})")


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


class UnsetVariable(ValueError):
    """A variable that the text uses is not set. The message is its name."""


def expand_variables(text: str, env: Mapping[str, str]) -> str:
    def value(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if name is None:
            return "$"
        if match[3] is not None:
            return env.get(name) or match[3]
        if name not in env:
            raise UnsetVariable(name)
        return env[name]

    return _REFERENCE.sub(value, text)


def escape_dollars(text: str) -> str:
    return text.replace("$", "$$")


def variables_in(text: str) -> list[str]:
    return [name for match in _REFERENCE.finditer(text) if (name := match[1] or match[2])]


def is_one_variable(text: str) -> bool:
    """Return whether the whole text stands for one variable."""
    match = _REFERENCE.fullmatch(text)
    return match is not None and text != "$$" and not match[3]
