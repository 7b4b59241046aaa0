"""Keep secrets out of checkpoints.

A secret that every attempt knows from its start is stored as a marker, which the next attempt fills in. One that
the loop has obtained, such as a refreshed token, is left out and named.
"""

from __future__ import annotations

import collections
import itertools
import os
import sys
from collections.abc import Mapping
from typing import Any

from resumer.job import secrets
from resumer.snapshot.graph import ObjectGraph

_COLLECTIONS = frozenset({list, tuple, set, frozenset, collections.deque})
_MAY_HOLD_TEXT = _COLLECTIONS | {str, bytes}


class Secret:
    """Stands for a secret. Nothing can store it, since its class is resumer's."""


def markers(graph: ObjectGraph) -> dict[str, str]:
    """Return a marker for each secret in the environment, the arguments and the set-up. The longest is first."""
    known = {}
    for node in graph.nodes:
        for name, value in node.named_parts():
            if type(value) is str and secrets.is_scripts_secret(_as_text(name), value):
                known[value] = f"\0setup.{''.join(node.path)}.{name}\0"
    in_arguments = secrets.conceal(sys.argv[1:], {}, "ARGS")[1]
    for name, value in (in_arguments | secrets.among(os.environ)).items():
        known[value] = f"\0env.{name}\0"
    return {value: known[value] for value in sorted(known, key=len, reverse=True)}


def without_secrets(pairs: list[Any], marked: Mapping[str, str]) -> list[Any]:
    """Take names and values in turn, and return them with a `Secret` for each secret that has no marker."""
    if _MAY_HOLD_TEXT.isdisjoint(map(type, pairs[1::2])):
        return pairs
    known = [text for text, marker in marked.items() if not marker.startswith("\0run.")]
    pairs = list(pairs)
    for place in range(1, len(pairs), 2):
        if _holds_secret(_as_text(pairs[place - 1]), pairs[place], known):
            pairs[place] = Secret()
    return pairs


def _holds_secret(name: str, value: Any, known: list[str]) -> bool:
    """Return whether a value is a secret, or has one in its collections. In text, the `known` ones get markers."""
    if type(value) is str:
        return secrets.is_scripts_secret(name, value) and not any(text in value for text in known)
    if type(value) is bytes:
        return secrets.names_credential(name) or any(os.fsencode(text) in value for text in known)
    items = value if type(value) in _COLLECTIONS else ()
    seen: set[int] = set()
    while items:  # Level by level, since a call for each of a million items would be slow.
        classes = set(map(type, items))
        if str in classes:
            texts = items if len(classes) == 1 else [item for item in items if type(item) is str]
            if any(_holds_secret(name, secret, known) for secret in secrets.in_script(name, texts)):
                return True
        if bytes in classes and any(
            _holds_secret(name, item, known) for item in items if type(item) is bytes
        ):
            return True
        if classes.isdisjoint(_COLLECTIONS):
            break
        inner = [item for item in items if type(item) in _COLLECTIONS]
        if list in classes or collections.deque in classes:  # Only these can hold themselves.
            unseen = {id(item): item for item in inner if id(item) not in seen}
            seen.update(unseen)
            inner = list(unseen.values())
        items = list(itertools.chain.from_iterable(inner))
    return False


def _as_text(name: object) -> str:
    """Return a dict's key as a name. Only text can say anything about its value."""
    return name if type(name) is str else ""
