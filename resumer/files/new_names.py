"""Find the first attempt's name for an output that each set-up names anew, as by the time or by a counter.

An output is known again by its *site*, the place in the set-up that has made it. While the attempt runs, a folder's
new name is also a link to the first one, for child programs and compiled code.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import sys
from collections.abc import Callable, Container
from pathlib import Path

import xxhash

from resumer.files.scope import Scope
from resumer.files.scratch import Use, error
from resumer.rundir import files

_MAX_MISSED = 10_000


class NewNames:
    """One rank's search for first names.

    Args:
        records: A folder with a record of each link, so that all ranks know it, and a kill does not leave it for good.
        scope: Tells the site of a call.
        sites: The path that each site has made in an earlier attempt.
        known: All paths that earlier attempts have written.
        hidden: The paths that this set-up does not see as they are.
    """

    def __init__(
        self,
        records: Path,
        scope: Scope,
        sites: dict[str, str],
        known: Container[str],
        hidden: Container[str],
    ) -> None:
        self._records = records
        self._scope = scope
        self._sites = sites
        self._known = known
        self._hidden = hidden
        self.missed: dict[str, str] = {}
        """The paths that the set-up has looked for in vain, with their sites."""

    def being_made(self, path: str, use: Use) -> str | None:
        """Return the output that this place in the set-up made in an earlier attempt, if it now makes another."""
        if not self._sites or use is Use.REMOVE:
            return None
        first = self._first_name(path, self._scope.site(path, use), is_folder=use is Use.FOLDER)
        if first and use is Use.FOLDER:
            if not os.path.isdir(os.path.dirname(path)):  # It may be about to get an alias too.
                raise error(errno.ENOENT, path)
            self._link(path, first)
        return first

    def link_missed(self, path: str) -> bool:
        """Link a folder that the set-up names, but only training makes, as Lightning's for its checkpoints."""
        if len(self.missed) >= _MAX_MISSED:
            return False
        # The link may have led here, to the first name. If training makes that again, its site must be the same.
        site = next((site for site, first in self._sites.items() if first == path), None)
        site = self.missed.setdefault(path, site or self._scope.site(path, Use.LOOK))
        first = self._first_name(path, site, is_folder=True)
        if not first or os.path.lexists(path):
            return False
        os.makedirs(os.path.dirname(path), exist_ok=True)
        self._link(path, first)
        return True

    def _first_name(self, path: str, site: str, *, is_folder: bool) -> str | None:
        first = self._sites.get(site)
        if not first or path in self._known or os.path.isdir(first) != is_folder:
            return None
        # Only the folder for the day may differ too.
        if Path(first).parent.parent != Path(path).parent.parent:
            return None
        # This set-up may skip making a folder that it sees, which shifts the sites.
        if first not in self._hidden and _without_numbers(first) != _without_numbers(path):
            return None
        return None if _is_in_arguments(os.path.basename(path)) else first

    def _link(self, new: str, first: str) -> None:
        """Make the link, unless the name is taken by now."""
        files.make_folder(self._records)
        with contextlib.suppress(FileExistsError):
            os.symlink(first, new)
            files.replace(self._records / xxhash.xxh3_64_hexdigest(os.fsencode(new)), f"{new}\0{first}")

    def links(self) -> dict[str, str]:
        """Return the first name of each link that any rank has made, by its new name."""
        pairs = (os.fsdecode(record.read_bytes()).split("\0") for record in self._records.glob("[!.]*"))
        return {new: first for new, first in pairs if os.path.islink(new) and os.readlink(new) == first}

    def remove_links(self, is_the_runs: Callable[[str], bool]) -> None:
        """Remove the links. One stays if another run may have come through it, as into a folder for the day."""
        for new, first in self.links().items():
            with contextlib.suppress(OSError):
                if all(is_the_runs(f"{first}/{name}") for name in files.folders(Path(first))):
                    os.unlink(new)


def _without_numbers(path: str) -> str:
    return re.sub(r"\d+", "", path)


def _is_in_arguments(name: str) -> bool:
    """Return whether the user has chosen this name."""
    return any(name in word.replace("=", "/").split("/") for word in sys.argv)
