"""Expand a `sweep:` block. Members differ only in arguments and environment, so they fit one job array."""

from __future__ import annotations

import hashlib
import itertools
import math
import re
from dataclasses import replace

from resumer.job import layers, secrets, values
from resumer.job.document import Node
from resumer.job.spec import Job

MAX_MEMBERS = 1000


def expand(job: Job, node: Node) -> tuple[tuple[Job, ...], int | None]:
    """The members, and how many may run at once."""
    block = _mapping(node, "sweep")
    for key, item in block.items():
        if key not in ("grid", "list", "parallel"):
            raise item.error(
                f"sweep.{key}", f"unknown key. {layers.suggest(key, ['grid', 'list', 'parallel'])}"
            )
    if ("grid" in block) == ("list" in block):
        raise node.error("sweep", "expected either grid or list.")
    if "grid" in block:
        axes = {
            key: _list(item, f"sweep.{key}") for key, item in _mapping(block["grid"], "sweep.grid").items()
        }
        count = math.prod(map(len, axes.values()))
        points = (dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values()))
    else:
        count = len(items := _list(block["list"], "sweep.list"))
        points = (_mapping(item, "sweep.list") for item in items)
    if count > MAX_MEMBERS:
        raise node.error("sweep", f"has {count} members, and the limit is {MAX_MEMBERS}. Split it.")
    members = tuple(_member(job, point) for point in points)
    if len({member.run_dir for member in members}) < len(members):
        raise node.error("sweep", "two members have the same values. Remove one.")
    try:
        return members, values.positive(str(block["parallel"].value)) if "parallel" in block else None
    except ValueError as error:
        raise block["parallel"].error("sweep.parallel", f"{error}.") from None


def _member(job: Job, point: dict[str, Node]) -> Job:
    args, env, labels = list(job.args), dict(job.env), []
    for key, node in point.items():
        if not isinstance(node.value, str):
            raise node.error(f"sweep.{key}", "expected one value.")
        if key.startswith("-"):
            if secrets.conceal([key, node.value], {}, "ARGS")[1]:
                raise node.error(f"sweep.{key}", "looks like a secret, and would become a folder's name.")
            args += [key, node.value]
        elif re.fullmatch(r"env\.[A-Za-z_][A-Za-z0-9_]*", key):
            if secrets.is_secret(key[4:], node.value):
                raise node.error(f"sweep.{key}", "looks like a secret, and would become a folder's name.")
            env[key[4:]] = node.value
        else:
            raise node.error(f"sweep.{key}", f"expected an option such as --{key}, or env.NAME.")
        labels.append(f"{key.lstrip('-').removeprefix('env.')}={node.value}")
    # Named by its values, not its place, so that a grid can grow without moving runs that exist.
    label = ",".join(sorted(labels))
    if len(label) > 100 or re.search(r"[^\w.,=+-]", label):
        digest = hashlib.sha256(label.encode()).hexdigest()[:8]
        label = re.sub(r"[^\w.,=+-]", "_", label)[:50] + f"-{digest}"
    return replace(job, name=f"{job.name}/{label}", run_dir=job.run_dir / label, args=tuple(args), env=env)


def _mapping(node: Node, key: str) -> dict[str, Node]:
    if not isinstance(node.value, dict) or not node.value:
        raise node.error(key, "expected `key: value` pairs.")
    return node.value


def _list(node: Node, key: str) -> list[Node]:
    if not isinstance(node.value, list) or not node.value:
        raise node.error(key, "expected a list with at least one entry.")
    return node.value
