"""Keep secrets out of checkpoints.

A secret that every attempt knows from its start is stored as a marker, which the next attempt fills in. One that
the loop has obtained, such as a refreshed token, is left out and named.
"""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from resumer.job import secrets
from resumer.snapshot.graph import ObjectGraph

_NAME = re.compile(
    r"(?i).*(password|passwd|passphrase|authorization|(api|access|secret|private)[-_]?key"
    r"|(api|access|auth|bearer|client|refresh|session|hf|hub|wandb|github)[-_]?(token|secret))"
)
_AMBIGUOUS_NAMES = ("token", "secret")
"""A language model has tokens too, so under these the value has to look like a key."""
_KEY = re.compile(r"(?=.*\d)[\w.+=-]{20,}")
_SHORTEST = 6


class Secret:
    """Stands for a secret. Nothing can store it, since its class is resumer's."""


def markers(index: ObjectGraph) -> dict[str, str]:
    """Return a marker for each secret in the environment, the arguments and the set-up. The longest is first."""
    known = {}
    for node in index.nodes:
        pairs = list(node.attributes.items())
        if issubclass(node.cls, dict):
            pairs += zip(node.items[::2], node.items[1::2], strict=True)
        for name, value in pairs:
            if type(value) is str and _is_secret(name, value):
                known[value] = f"\0setup.{''.join(node.path)}.{name}\0"
    in_arguments = secrets.conceal(sys.argv[1:], {}, "ARGS")[1]
    for name, value in (in_arguments | secrets.among(os.environ)).items():
        known[value] = f"\0env.{name}\0"
    return {value: known[value] for value in sorted(known, key=len, reverse=True)}


def without_secrets(pairs: list[Any], marked: Mapping[str, str]) -> list[Any]:
    """Take names and values in turn, and return them with a `Secret` for each secret that has no marker."""
    if {str, bytes}.isdisjoint(map(type, pairs[1::2])):
        return pairs
    known = [text for text, marker in marked.items() if not marker.startswith("\0run.")]
    pairs = list(pairs)
    for place in range(1, len(pairs), 2):
        name, value = pairs[place - 1 : place + 1]
        if type(value) is str:
            is_hidden = _is_secret(name, value) and not any(text in value for text in known)
        elif type(value) is bytes:
            is_hidden = _is_secrets_name(name) or any(os.fsencode(text) in value for text in known)
        else:
            continue
        if is_hidden:
            pairs[place] = Secret()
    return pairs


def _is_secret(name: object, value: str) -> bool:
    if type(name) is str and name in _AMBIGUOUS_NAMES:
        return bool(_KEY.fullmatch(value))
    return len(value) >= _SHORTEST and _is_secrets_name(name)


def _is_secrets_name(name: object) -> bool:
    return type(name) is str and _matches(name)


@functools.lru_cache(4096)
def _matches(name: str) -> bool:
    return bool(_NAME.fullmatch(name[-40:]))
