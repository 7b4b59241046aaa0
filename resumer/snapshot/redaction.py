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
    r"(?i).*(password|passwd|passphrase|authorization|(api|access|secret|private)[-_]?keys?"
    r"|(api|access|auth|bearer|client|refresh|session|hf|hub|wandb|github)[-_]?(token|secret))"
)
_LOOKUP_KEY = re.compile(r"(?!.*(openai|anthropic|wandb|comet|aws))[^A-Z]*keys?_*")
"""A name such as `cache_key`, whose value may be a hash."""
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
    if {str, bytes, list, tuple}.isdisjoint(map(type, pairs[1::2])):
        return pairs
    known = [text for text, marker in marked.items() if not marker.startswith("\0run.")]
    pairs = list(pairs)
    for place in range(1, len(pairs), 2):
        if _holds_secret(pairs[place - 1], pairs[place], known):
            pairs[place] = Secret()
    return pairs


def _holds_secret(name: object, value: object, known: list[str]) -> bool:
    """Return whether a value, or an item of it, is a secret. In text, the `known` ones get markers instead."""
    if type(value) is str:
        return _is_secret(name, value) and not any(text in value for text in known)
    if type(value) is bytes:
        return _is_secrets_name(name) or any(os.fsencode(text) in value for text in known)
    if (type(value) is list or type(value) is tuple) and value and type(value[0]) is str:
        return _holds_secret(name, value[0], known) or _holds_secret(name, value[-1], known)
    return False


def _is_secret(name: object, value: str) -> bool:
    if secrets.passwords_in(value) and len(value.split()) == 1:  # A document may quote such a URL.
        return True
    if type(name) is not str or len(value) < _SHORTEST:
        return False
    if _matches(name):
        return True
    return secrets.looks_like_key(name, value) and not _LOOKUP_KEY.fullmatch(name)


def _is_secrets_name(name: object) -> bool:
    return type(name) is str and _matches(name)


@functools.lru_cache(4096)
def _matches(name: str) -> bool:
    return bool(_NAME.fullmatch(name[-40:]))
