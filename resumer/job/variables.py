"""`$NAME`, `${NAME}` and `${NAME:-default}` in a job's text. `$$` is a dollar sign."""

from __future__ import annotations

import re
from collections.abc import Mapping

_REFERENCE = re.compile(r"\$(?:\$|([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(?::-([^}]*))?\})")


class Unset(ValueError):
    """Its text is the variable's name."""


def expand(text: str, env: Mapping[str, str]) -> str:
    def value(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if name is None:
            return "$"
        if match[3] is not None:
            return env.get(name) or match[3]
        if name not in env:
            raise Unset(name)
        return env[name]

    return _REFERENCE.sub(value, text)


def escape(text: str) -> str:
    return text.replace("$", "$$")


def names_in(text: str) -> list[str]:
    return [name for match in _REFERENCE.finditer(text) if (name := match[1] or match[2])]


def is_reference(text: str) -> bool:
    """Whether the whole text stands for one variable."""
    match = _REFERENCE.fullmatch(text)
    return match is not None and text != "$$" and not match[3]
