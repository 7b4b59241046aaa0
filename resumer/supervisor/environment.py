"""The part of a launch that only the node can fill in: the variables in `env`, and the network interface."""

from __future__ import annotations

import os
from dataclasses import replace

from resumer.errors import InputError
from resumer.ipc import network
from resumer.job import variables
from resumer.rundir.records import Launch


def complete(launch: Launch, *, local: bool) -> tuple[Launch, str]:
    """Call after the job's setup lines. Also returns the address on which torchrun's store would listen."""
    env = dict(launch.env)
    for name, text in launch.expanded.items():
        try:
            env[name] = variables.expand(text, {**os.environ, **env})
        except variables.Unset as unset:
            raise InputError(
                f"env.{name} uses ${unset}, which is not set. Export it, give it a default as in "
                f"${{{unset}:-}}, or write $$ for a dollar sign."
            ) from None
    if local:
        return replace(launch, env=env), "127.0.0.1"
    interface = network.of_this_node({**os.environ, **env})
    if interface.names:
        env[network.GLOO] = interface.names
    return replace(launch, env=env), interface.address
