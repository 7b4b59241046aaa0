"""Give a variable that names the run's outputs by the time, or by chance, the text that it had in earlier attempts.

A checkpoint has only digests of the set-up's texts, since any of them may be a secret. The earlier text is found
again in the paths that the run has written, so a text that names no output is never put back.
"""

from __future__ import annotations

import itertools
import os
import pathlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from resumer.snapshot import baseline, digests
from resumer.snapshot.baseline import KEYS, Change
from resumer.snapshot.graph import Node, ObjectGraph, name_of

_TEXT_LENGTHS = range(6, 300)
_MOST_TEXTS = 1000


def record(graph: ObjectGraph, of_run: Collection[str]) -> list[list[Any]]:
    """Return the path, name, length and digest of each text that may name an output, nearest to the variables first."""
    texts = itertools.islice(_texts(graph, of_run), _MOST_TEXTS)
    return [[node.path, name, len(_core(text)), _digest(_core(text))] for node, name, text in texts]


def _texts(graph: ObjectGraph, of_run: Collection[str]) -> Iterator[tuple[Node, str, Any]]:
    """Yield the owner, the name and the value of each attribute or entry that could be such a name.

    One that comes from the environment is none, nor is one with a text `of_run` in it, such as the run's directory.
    """
    of_this_process = {os.uname().nodename, *os.environ.values()}
    for node in graph.nodes:
        for name, value in node.named_parts():
            text = str(value) if type(name) is str and type(value) in (str, pathlib.PosixPath) else ""
            could_be_stamped = len(text) in _TEXT_LENGTHS and any(map(str.isdigit, text))
            if could_be_stamped and text not in of_this_process and not any(own in text for own in of_run):
                yield node, name, value


def _core(value: object) -> str:
    return str(value).removeprefix("./").rstrip("/")


def _digest(text: str) -> int:
    return digests.of_bytes(os.fsencode(text)) % 2**48


def put_back_texts(graph: ObjectGraph, recorded: Iterable[list[Any]], outputs: Collection[str]) -> list[str]:
    """Replace each text that has changed and named one of the outputs. Return the names of those."""
    earlier = {(*path, name): (length, digest) for path, name, length, digest in recorded}
    replaced = []
    for node, name, value in _texts(graph, ()):
        now = _core(value)
        length, digest = earlier.get((*node.path, name), (0, _digest(now)))
        if digest == _digest(now):
            continue
        parts = (path[start : start + length] for path in outputs for start in range(len(path) - length + 1))
        before = next((part for part in parts if _digest(part) == digest), None)
        if before:
            text = type(value)(str(value).replace(now, before))
            is_attribute = name in node.attributes
            baseline.apply(
                Change(node, f".{name}", [text]) if is_attribute else Change(node, KEYS, [name, text])
            )
            replaced.append(name_of([*node.path, f".{name}"]))
    return replaced
