"""Expand a `sweep:` block. A member is the job with some keys replaced, and some arguments added."""

from __future__ import annotations

import hashlib
import itertools
import math
import os
import re
from collections.abc import Callable
from dataclasses import replace

from resumer.job import layers, placeholders, secrets, values
from resumer.job.document import YamlNode
from resumer.job.spec import KEYS, Job

MAX_MEMBERS = 1000


_FIXED = ("name", "run_dir", "profile", "sweep")

Build = Callable[[layers.Flat], Job]
Member = tuple[Job, dict[str, str]]


def expand(node: YamlNode, build: Build) -> tuple[tuple[Member, ...], int | None]:
    """Return the members with their values, and how many may run at once. `build` gives the job with keys replaced."""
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
        items = _list(block["list"], "sweep.list")
        count = len(items)
        points = (_mapping(item, "sweep.list") for item in items)
    if count > MAX_MEMBERS:
        raise node.error("sweep", f"has {count} members, and the limit is {MAX_MEMBERS}. Split it.")
    plain = build({})
    members = tuple(_member(point, lambda keys: build(keys) if keys else plain) for point in points)
    if len({member.run_dir for member, _ in members}) < len(members):
        raise node.error("sweep", "two members have the same values. Remove one.")
    try:
        return members, values.positive(str(block["parallel"].value)) if "parallel" in block else None
    except ValueError as error:
        raise block["parallel"].error("sweep.parallel", f"{error}.") from None


def _member(point: dict[str, YamlNode], build: Build) -> Member:
    args = []
    env = {}
    swept = {}
    keys: layers.Flat = {}
    for key, node in point.items():
        words = (
            [node.value]
            if isinstance(node.value, str)
            else [item.value for item in node.value if isinstance(item, YamlNode)]
        )
        is_job_key = (
            key.partition(".")[0].lower().replace("-", "_") in KEYS
            and not key.startswith("env.")
            and key[-1] != "="
        )
        if (
            not words
            or not all(isinstance(word, str) for word in words)
            or not (is_job_key or isinstance(node.value, str))
        ):
            raise node.error(f"sweep.{key}", "expected one value.")
        text = " ".join(map(str, words))
        added = []
        if is_job_key and key not in _FIXED:
            keys |= layers.flatten({key: node})
        elif key.endswith("=") or key.startswith("-"):
            added = [key + text] if key.endswith("=") else [key, text]
        elif re.fullmatch(r"env\.[A-Za-z_][A-Za-z0-9_]*", key):
            env[key[4:]] = text
        else:
            raise node.error(
                f"sweep.{key}",
                f"expected an option such as --{key} or {key}=, env.NAME, or a key such as nodes.",
            )
        if secrets.conceal(added or text.split(), {}, "ARGS")[1] or (
            key.startswith("env.") and secrets.is_secret(key[4:], text)
        ):
            raise node.error(f"sweep.{key}", "looks like a secret, and would become a folder's name.")
        args += added
        swept[key.lstrip("-").removeprefix("env.").removesuffix("=")] = text
    job = build(keys)
    job = replace(job, args=(*job.args, *args), env=job.env | env)
    # Hydra and nanoGPT cannot take a second = in `key=value`. A member that exists keeps its folder.
    labels = [_label(swept, "=", ","), _label(swept, "-", "_")]
    if any(placeholders.PATTERN.search(argument.partition("=")[2]) for argument in job.args):
        labels.reverse()
    label = next((label for label in labels if os.path.exists(job.run_dir / label / "run.json")), labels[0])
    return replace(job, name=f"{job.name}/{label}", run_dir=job.run_dir / label), swept


def _label(swept: dict[str, str], within: str, between: str) -> str:
    """Name a member by its values and not its place, so that a grid can grow without moving the runs that exist."""
    label = between.join(sorted(f"{name}{within}{text}" for name, text in swept.items()))
    unfit = rf"[^\w.+\-{re.escape(within + between)}]"
    if len(label) > 100 or re.search(unfit, label):
        digest = hashlib.sha256(label.encode()).hexdigest()[:8]
        label = re.sub(unfit, "_", label)[:50] + f"-{digest}"
    return label


def _mapping(node: YamlNode, key: str) -> dict[str, YamlNode]:
    if not isinstance(node.value, dict) or not node.value:
        raise node.error(key, "expected `key: value` pairs.")
    return node.value


def _list(node: YamlNode, key: str) -> list[YamlNode]:
    if not isinstance(node.value, list) or not node.value:
        raise node.error(key, "expected a list with at least one entry.")
    return node.value
