"""Tell the options of sbatch or srun from the command that follows them. `--help` says which take a value."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from resumer.schedulers.slurm import commands

_IN_HELP = re.compile(r"^ +(?:-(\w),? +)?--([\w-]+)(=?)", re.MULTILINE)
_NOT_IN_HELP = {"wrap": True, "test-only": False, "stepmgr": False, "consolidate-segments": False}
"""Whether these take a value. So do all others that the help leaves out."""


@dataclass(frozen=True)
class Option:
    name: str
    """The long name, if it is known."""
    value: str | None = None

    def __str__(self) -> str:
        if len(self.name) == 1:
            return f"-{self.name}{self.value or ''}"
        return f"--{self.name}" if self.value is None else f"--{self.name}={self.value}"


@functools.cache
def _table(program: str) -> tuple[dict[str, str], dict[str, bool]]:
    """Return the long name of each letter, and for each long name whether it needs a value."""
    long_names = {}
    needs_value: dict[str, bool] = {}
    for letter, name, equals in _IN_HELP.findall(commands.run([program, "--help"])):
        long_names[letter] = name
        needs_value[name] = needs_value.get(name) or bool(equals)
    return long_names, needs_value | _NOT_IN_HELP


def split(
    program: str, words: Sequence[str], own_flags: Sequence[str] = ()
) -> tuple[list[Option], list[str]]:
    """Return the leading options, and the words after them. `own_flags` are further options with no value."""
    long_names, needs_value = _table(program)
    needs_value = needs_value | dict.fromkeys(own_flags, False)
    options = []
    rest = list(words)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if word == "--":
            break
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            longer = [known for known in needs_value if known.startswith(name)]
            name = longer[0] if len(longer) == 1 else name
        else:
            name = long_names.get(word[1], word[1])
            value = word[2:]
            if value[:1].isalpha() and not needs_value.get(name, True):  # as in `-lv`
                rest.insert(0, f"-{value}")
                value = ""
            equals = "=" if value else ""
        if not equals and rest and needs_value.get(name, True) and not rest[0].startswith("--"):
            options.append(Option(name, rest.pop(0)))
        else:
            options.append(Option(name, value if equals else None))
    return options, rest
