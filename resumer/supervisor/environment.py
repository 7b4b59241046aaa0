"""The part of a launch that only the node can fill in: variables in `env` and `container`, and the interface."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from resumer.errors import InputError
from resumer.ipc import network
from resumer.job import placeholders, secrets
from resumer.rundir.records import Launch


def complete(launch: Launch, *, local: bool) -> tuple[Launch, str]:
    """Call after the job's setup lines. Also returns the address on which torchrun's store would listen."""
    env = dict(launch.env)
    for name, text in launch.expanded.items():
        env[name] = _expanded(f"env.{name}", text, {**os.environ, **env})
    words = container(launch.container, {**os.environ, **env}, older_launch=launch.older_launch)
    launch = replace(launch, container=words)
    if local:
        return replace(launch, env=env), "127.0.0.1"
    interface = network.of_this_node({**os.environ, **env})
    if interface.names:
        env[network.GLOO] = interface.names
    return replace(launch, env=env), interface.address


def container(words: Sequence[str], env: Mapping[str, str], *, older_launch: bool) -> list[str]:
    """Return the container's command, with its variables and secrets filled in."""
    if not older_launch:
        words = [_expanded("container", word, env) for word in words]
    return secrets.reveal(words, env)


def _expanded(key: str, text: str, env: Mapping[str, str]) -> str:
    try:
        return placeholders.expand_variables(text, env)
    except placeholders.UnsetVariable as unset:
        raise InputError(
            f"{key} uses ${unset}, which is not set. Export it, give it a default as in "
            f"${{{unset}:-}}, or write $$ for a dollar sign."
        ) from None
