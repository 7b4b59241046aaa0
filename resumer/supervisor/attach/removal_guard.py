"""`python -m resumer.supervisor.attach.removal_guard ATTEMPT rm|mv WORD...`: keep what that command is about to drop.

It runs when the script's first lines run again. `rm -rf out.old; mv out out.old` would then delete the results that
its first run had set aside. Files from before the run get a second name in the attempt's folder.
"""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from resumer.files import history
from resumer.rundir.layout import AttemptDir, token

COMMANDS = ("rm", "mv")


def wrapper(command: str, attempt: AttemptDir) -> str:
    """Return a script to stand in for the command. It only passes on once the ranks have begun, or in a container."""
    python = shlex.quote(sys.executable)
    guard = shlex.join(["-m", "resumer.supervisor.attach.removal_guard", str(attempt.path), command])
    has_begun = f"[ -e {shlex.quote(f'{attempt.path}/progress.json')} ]"
    return f'#!/bin/sh\n{has_begun} || [ ! -x {python} ] || {python} {guard} "$@" || exit\ncommand -p {command} "$@"\n'


def main(attempt: AttemptDir, command: str, words: list[str]) -> None:
    if attempt.progress():
        return
    created = attempt.run.identity().created
    names = [word for word in words if not word.startswith("-")]
    if command == "mv":
        names = list(filter(os.path.isfile, names[-1:]))
    older = [path for name in names for path in _from_before(name, created)]
    aside = f"{attempt.path}/files/removed-{token()}"
    for path in older:
        history.keep(path, aside + os.path.abspath(path), may_link=True)
    if older:
        print(
            f"resumer: `{command}` runs again, and meets files from before the run in {', '.join(names)}. "
            f"They are kept in {aside}",
            file=sys.stderr,
        )


def _from_before(name: str, created: float) -> Iterator[str]:
    """Yield the plain files that are older than the run. One that was unpacked since has only an old mtime."""
    if os.path.islink(name):
        return
    if os.path.isfile(name) and os.path.getmtime(name) < created:  # A `mv` has renewed its ctime.
        yield name
    for path in Path(name).rglob("*"):
        if path.is_file() and not path.is_symlink() and path.stat().st_ctime < created:
            yield str(path)


if __name__ == "__main__":
    try:
        main(AttemptDir.at(sys.argv[1]), sys.argv[2], sys.argv[3:])
    except OSError as error:
        sys.exit(f"resumer: `{sys.argv[2]}` was not run, since older files could not be kept first: {error}")
