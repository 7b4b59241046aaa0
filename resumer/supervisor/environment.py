"""What a node fills in before it starts a job's code: the variables in `env` and `container`, and the interface."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from resumer.errors import InputError
from resumer.ipc import network
from resumer.job import placeholders, secrets
from resumer.job.spec import Job
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Launch


def of_job(job: Job, run: RunDir) -> tuple[dict[str, str], dict[str, str]]:
    """Return the job's variables with their placeholders filled in: the plain ones, and those for `expand`.

    Secrets are not recorded. They reach the job's code in the environment that the job was started with.
    """
    identity = run.identity()
    plain, to_expand = {}, {}
    for name, value in secrets.without_hidden(job.env).items():
        if identity.expands_env and "$" in value:
            folder = Path(placeholders.escape_dollars(str(run.path)))
            to_expand[name] = placeholders.fill(value, folder, placeholders.escape_dollars(identity.name))
        else:
            plain[name] = (
                placeholders.fill(value, run.path, identity.name) if identity.placeholders else value
            )
    return plain, to_expand


def expand(plain: Mapping[str, str], to_expand: Mapping[str, str]) -> dict[str, str]:
    """Return both kinds of variable. Each of the second may refer to this process's, and to those before it."""
    env = dict(plain)
    for name, text in to_expand.items():
        env[name] = _expanded(f"env.{name}", text, {**os.environ, **env})
    return env


def complete(launch: Launch, *, local: bool) -> tuple[Launch, str]:
    """Call after the job's setup lines. Also returns the address on which torchrun's store would listen."""
    env = expand(launch.env, launch.expanded)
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
