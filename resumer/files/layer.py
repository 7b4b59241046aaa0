"""A layer stands between the script and the file system, and says where each call really goes."""

from __future__ import annotations

import errno
import os
import shutil
from typing import IO, Any

from resumer.files.scratch import Scratch, Use, error

KERNEL = ("/proc/", "/sys/", "/dev/")
_MAX_LINKS = 40


class Layer:
    """Sends the writes that `discards` picks to a scratch folder. Its own file calls go to the layer below it.

    `resolve` gives the paths that the other methods take.
    """

    def __init__(self, scratch: Scratch | None = None) -> None:
        self.scratch = scratch
        self.aliases: dict[str, str] = {}
        self.folders: dict[int, str] = {}
        """The path by which each open folder was opened. Its descriptor may lead into the scratch folder."""

    def discards(self, path: str, use: Use) -> bool:
        return self.scratch is not None

    def changing(self, path: str, use: Use) -> None:
        """Called ahead of a change that is not discarded."""

    def changed(self, path: str) -> None:
        """Called after it. For a file that was opened, that is when it is closed."""

    def opened(self, path: str | None, descriptor: int, file: IO[Any] | None = None) -> None:
        """Called when a file is opened for writing. It is called again, with no path, for a file object."""

    def closed(self, descriptor: int) -> None:
        """Called when a descriptor has been closed."""

    def missed(self, given: object) -> bool:
        """Called when a path that was looked for is absent. Return True to have the call look again."""
        return False

    def resolve(self, path: str, follow: bool = True, links: int = 0) -> str:
        """Return the absolute path with aliases and links followed. A last link is followed only with `follow`."""
        folder, name = os.path.split(path.rstrip("/"))
        if not name:
            return "/"
        folder = self.resolve(folder, True, links)
        if name in (".", ".."):
            shown = self.find(folder)
            if os.path.isdir(shown):
                return folder if name == "." else os.path.dirname(folder)
            if os.path.isdir(folder):  # Only this layer has removed the folder.
                raise error(errno.ENOTDIR if os.path.lexists(shown) else errno.ENOENT, path)
        path = os.path.join(folder, name)
        path = self.aliases.get(path, path)
        if not follow or path.startswith(KERNEL):  # Links such as /dev/stdout are magic.
            return path
        found = self.find(path)
        if not os.path.islink(found):
            return path
        if links > _MAX_LINKS:
            raise error(errno.ELOOP, path)
        return self.resolve(os.path.join(folder, os.readlink(found)), True, links + 1)

    def find(self, path: str) -> str:
        return self.scratch.find(path) if self.scratch else path

    def route(self, path: str, use: Use) -> str:
        """Return the path that the call is to use."""
        if use in (Use.READ, Use.LOOK):
            return self.find(path)
        if self.scratch and self.discards(path, use):
            return self.scratch.to_change(path, use)
        self.changing(path, use)
        return path

    def remove(self, path: str, *, is_folder: bool) -> bool:
        """Remove the path in the scratch folder and return True, or return False if the call is to be made."""
        if self.scratch and self.discards(path, Use.REMOVE):
            self.scratch.remove(path, is_folder=is_folder)
            return True
        self.changing(path, Use.REMOVE)
        return False

    def rename(self, old: str, new: str) -> None:
        keeps_old = self.discards(old, Use.REMOVE)
        if self.scratch and keeps_old:
            self.scratch.rename(old, new)
        elif self.scratch and self.discards(new, Use.REMOVE):
            if os.path.lexists(self.find(new)):
                self.scratch.remove(new, is_folder=os.path.isdir(old))
            shutil.move(old, self.scratch.to_change(new, Use.CREATE))
        else:
            inside = [
                os.path.join(folder, name).removeprefix(old)
                for folder, folders, names in (() if os.path.islink(old) else os.walk(old))
                for name in folders + names
            ]
            paths = [top + rest for top in (old, new) for rest in ("", *inside)]
            for path in paths:
                self.changing(path, Use.REMOVE)
            try:
                os.replace(old, new)
            finally:
                for path in paths:
                    self.changed(path)
