"""What a node works out before it starts a job's code: its variables, its interface, and which Python runs it."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from resumer.errors import InputError
from resumer.ipc import network
from resumer.ipc.status_page import VERSION
from resumer.job import placeholders, secrets
from resumer.job.spec import Job
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Launch
from resumer.schedulers.base import ENV_PATH

_CHECK = """
import importlib.util, os, sys
for name in ("torch", "resumer"):
    importlib.util.find_spec(name) or sys.exit(f"it has no {name}")
try:
    from resumer.ipc.status_page import VERSION
except ImportError:
    VERSION = None
str(VERSION) == sys.argv[1] or sys.exit("its resumer is of another release than the one that submitted the job")
print("sees", os.path.isdir(sys.argv[2]))
"""


def of_job(job: Job, run: RunDir) -> tuple[dict[str, str], dict[str, str]]:
    """Return the job's variables with their placeholders filled in: the plain ones, and those for `expand`.

    Secrets are not recorded. They reach the job's code in the environment that the job was started with.
    """
    run_name = run.identity().name
    older = run.older_ways()
    plain = {}
    to_expand = {}
    for name, value in secrets.without_hidden(job.env).items():
        if "$" in value and not older.env_is_text:
            folder = Path(placeholders.escape_dollars(str(run.path)))
            to_expand[name] = placeholders.fill(value, folder, placeholders.escape_dollars(run_name))
        elif older.placeholders_are_text:
            plain[name] = value
        else:
            plain[name] = placeholders.fill(value, run.path, run_name)
    return plain, to_expand


def expand(plain: Mapping[str, str], to_expand: Mapping[str, str]) -> dict[str, str]:
    """Return both kinds of variable. Each of the second may refer to this process's, and to those before it."""
    env = dict(plain)
    for name, text in to_expand.items():
        env[name] = _expanded(f"env.{name}", text, {**os.environ, **env})
    return env


def complete(launch: Launch, run: RunDir, *, local: bool) -> tuple[Launch, str]:
    """Return the launch with this node's variables, and the address for torchrun's store. The setup lines have run."""
    env = expand(launch.env, launch.expanded)
    words = container(launch.container, {**os.environ, **env}, run)
    launch = replace(launch, container=words)
    if local:
        return replace(launch, env=env), "127.0.0.1"
    interface = network.of_this_node({**os.environ, **env})
    if interface.names:
        env[network.GLOO] = interface.names
    return replace(launch, env=env), interface.address


def container(words: Sequence[str], env: Mapping[str, str], run: RunDir) -> list[str]:
    """Return the container's command, with its variables and secrets filled in."""
    if not run.older_ways().container_is_text:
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


@dataclass(frozen=True)
class Interpreter:
    command: list[str]
    """With the container's command before it, if there is one."""
    problem: str | None = None
    warning: str | None = None
    sees_memory: bool = True
    """Whether the node's /dev/shm is its own too."""


def find_python(launch: Launch, in_memory: str) -> Interpreter:
    """Find the ranks' Python for a completed launch, and check it without torch.

    `in_memory` is a folder in /dev/shm.
    """
    if not launch.python and not launch.container:
        return Interpreter([sys.executable], warning=_other_python())
    env = {**os.environ, **launch.env}
    name = launch.python or "python3"
    command = [*launch.container, name]
    try:
        done = subprocess.run(
            [*command, "-c", _CHECK, str(VERSION), in_memory],
            cwd=launch.workdir,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
        if done.returncode == 0:
            return Interpreter(command, sees_memory="sees True" in done.stdout)
        why = done.stderr.strip()[-1000:] or f"it ended with status {done.returncode}"
    except OSError as error:
        why = f"{error.filename}: {error.strerror}"
    where = (
        "in the container"
        if launch.container
        else f"({shutil.which(name, path=env.get('PATH')) or 'not found'})"
    )
    fix = "Install torch and this release of resumer for it, or set `python` to one that has them."
    return Interpreter(command, problem=f"{name} {where} cannot run the ranks: {why}.\n{fix}")


def _other_python() -> str | None:
    before, now = (shutil.which("python", path=os.environ.get(name)) for name in (ENV_PATH, "PATH"))
    if not now or now == before or os.path.dirname(now) == os.path.dirname(sys.executable):
        return None
    return (
        f"setup leads to {now}, but the ranks run {sys.executable}. To use the first, set `python: python`."
    )
