"""Give a resumed rank the arguments that it began with.

The shell works them out anew in each attempt, from the date, a random number or the newest checkpoint. Only the
addresses of nodes, and paths that are gone, have to be this attempt's.
"""

from __future__ import annotations

import contextlib
import difflib
import os
import re
import shlex
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from resumer.files import shelter
from resumer.job import secrets
from resumer.rundir import files
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Launch
from resumer.supervisor.attach.meeting import ENV_NODES


@dataclass(frozen=True)
class First:
    """arguments/RANK.json"""

    script: str
    """A digest of the script's commands."""
    words: list[str]
    paths: list[str]
    """The words that named a file or a folder."""


@dataclass(frozen=True)
class Chosen:
    to_use: list[str]
    of_run: list[str]
    """What the checkpoints record, and compare."""
    replaced: list[tuple[list[str], list[str]]] = field(default_factory=list)
    """The first words, each with those of this attempt that they stand in for."""

    @property
    def note(self) -> str | None:
        changes = [
            f"{shlex.join(first) or 'nothing'} in place of {shlex.join(new) or 'nothing'}"
            for first, new in self.replaced
        ]
        return f"the program keeps its first arguments: {'; '.join(changes)}" if changes else None

    def link_outputs(self, outputs: Collection[str]) -> None:
        """Let the script's later lines find the outputs under this attempt's name for their folder."""
        for first_words, new_words in self.replaced:
            for first, new in zip(map(_value, first_words), map(_value, new_words), strict=False):
                first = os.path.realpath(first)
                is_another = first != os.path.realpath(new) and os.path.exists(first)
                if not is_another or not any(Path(path).is_relative_to(first) for path in outputs):
                    continue
                for path in filter(Path.is_file, [Path(first), *Path(first).rglob("*")]):
                    link = Path(new) / path.relative_to(first)
                    with contextlib.suppress(OSError):  # The script may have made one of that name.
                        link.parent.mkdir(parents=True, exist_ok=True)
                        if str(path) in outputs and _is_only_begun(link, path):
                            link.unlink()
                        files.link_or_copy(path, link)


def choose(run: RunDir, launch: Launch, rank: int, given: list[str]) -> Chosen:
    path = run.path / "arguments" / f"{rank}.json"
    words = secrets.hide_arguments(given, os.environ)
    may_change = "args" in launch.settings.allow_changes
    first = files.read_record(path, First) if launch.is_resume and not may_change else None
    if first is None:
        files.make_folder(path.parent)
        paths = [word for word in words if os.path.exists(_value(word))]
        files.write_record(path, First(launch.target[1], words, paths))
        return Chosen(given, words)
    chosen = merge(first, words, given, os.environ[ENV_NODES].split(","))
    if chosen.replaced and first.script != launch.target[1]:
        return Chosen(given, words)  # The user has edited the script, so the run's own check decides.
    return chosen


def merge(first: First, words: list[str], given: list[str], nodes: list[str]) -> Chosen:
    """Choose between the first words and this attempt's, one by one. `words` is `given` with the secrets hidden."""
    address = re.compile(rf"\b({'|'.join(map(re.escape, nodes))}|\d+\.\d+\.\d+\.\d+)\b")

    def must_be_new(old: str, new: str) -> bool:
        is_gone = old in first.paths and not os.path.exists(_value(old))
        return old == new or is_gone or secrets.HIDDEN in old or bool(address.search(new))

    chosen = Chosen([], first.words)
    matcher = difflib.SequenceMatcher(None, first.words, words, autojunk=False)
    for _, old_start, old_end, start, end in matcher.get_opcodes():
        old_words = first.words[old_start:old_end]
        for old, index in zip(old_words, range(start, end), strict=False):
            if must_be_new(old, words[index]):
                chosen.to_use.append(given[index])
            else:
                chosen.to_use.append(old)
                chosen.replaced.append(([old], [words[index]]))
        missing = old_words[end - start :]
        added = words[start + len(old_words) : end]
        chosen.to_use.extend(missing)
        if missing or added:
            chosen.replaced.append((missing, added))
    return chosen


def _is_only_begun(new: Path, output: Path) -> bool:
    """Return whether the shell has written the mere beginning of an output under its new name, such as a header."""
    is_shorter = new.is_file() and new.stat().st_size < output.stat().st_size
    return is_shorter and shelter.begins_with(str(output), str(new))


def _value(word: str) -> str:
    return word.rpartition("=")[2]
