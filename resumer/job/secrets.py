"""Keep the values of secret variables out of everything that resumer records."""

from __future__ import annotations

import re
from collections.abc import Mapping

HIDDEN = "<hidden>"

_NAME = re.compile(r"(^|_)(TOKEN|SECRETS?|PASSWORD|PASSWD|PASS|KEY|APIKEY|CREDENTIALS?|AUTH|WEBHOOK)(_|$)")
_PASSWORD_IN_URL = re.compile(r"://[^/\s:@]*:[^/\s@]+@")
_SHORTEST = 6  # Hiding "1" or "true" would garble all other text, and protect nothing.


def is_secret(name: str, value: str) -> bool:
    name = name.upper()
    named = _NAME.search(name) and not name.endswith(("_FILE", "_PATH", "_DIR", "_SOCK"))
    return len(value) >= _SHORTEST and bool(named or _PASSWORD_IN_URL.search(value))


def among(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if is_secret(name, value)}


def hide(text: str, env: Mapping[str, str]) -> str:
    for value in sorted(set(among(env).values()) - {HIDDEN}, key=len, reverse=True):
        text = text.replace(value, HIDDEN)
    return text
