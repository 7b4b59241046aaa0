"""Decide, phase by phase, what the script sees of its files and which of its writes are real.

| Phase    | Reads see                                  | Writes                                              |
| SET_UP   | The run's outputs as they were before it   | Discarded for those outputs, and else real          |
| REPLAY   | The files as of the checkpoint             | Discarded                                           |
| TRAINING | The real files                             | Real. The journal keeps the old version.            |
| PROOF    | The files as of the stop                   | Discarded                                           |

The outputs are the files that training has changed in any attempt, and the folders that the run has made for them.
"""

from __future__ import annotations

import atexit
import contextlib
import enum
import errno
import fcntl
import gc
import io
import mmap
import os
import re
import shutil
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, Any

from resumer.cpython import frames
from resumer.files import before, calls, configs, history, mappings, trackers
from resumer.files.code_copy import CodeCopy
from resumer.files.history import SET_UP, Kind
from resumer.files.journal import Journal
from resumer.files.layer import Layer
from resumer.files.links import Links
from resumer.files.scope import Scope
from resumer.files.scratch import Scratch, Use, error, known_as
from resumer.patches import base
from resumer.rundir.layout import RunDir

_MAX_MISSED = 10_000
current: View | None = None


class Phase(enum.Enum):
    SET_UP = enum.auto()
    REPLAY = enum.auto()
    TRAINING = enum.auto()
    PROOF = enum.auto()


class View(Layer):
    """One rank's view. A run that a release began without a journal has only its proof's step discarded."""

    def __init__(
        self,
        run: RunDir,
        attempt: int,
        rank: int,
        ignored: Collection[str],
        code: CodeCopy | None = None,
        starts_over: bool = False,
    ) -> None:
        """`starts_over`: no checkpoint will replace what this set-up builds, so it must not find a cache."""
        super().__init__()
        self.phase = Phase.SET_UP
        self._folder = history.folder_of(run)
        self._attempt = attempt
        self._rank = rank
        self._code = code
        workdir = os.getcwd()
        self.scope = Scope(str(self._folder.parent), workdir, ignored)
        self.journal = Journal(run, attempt, rank, workdir) if run.identity().file_view else None
        self.past = history.read(run, attempt, workdir)
        self.past.forget(self.scope.is_ignored)
        self.stale: dict[str, str] = {}
        """The files that are not as of the checkpoint, with the stamps that they had then."""
        self.on_stale_read: Callable[[str], None] = lambda path: None
        self._open: dict[int, str] = {}
        self._objects: weakref.WeakSet[IO[Any]] = weakref.WeakSet()
        self._editable: set[str] = set()
        self._databases: set[str] = set()
        self._before_replay: dict[str, str] = {}
        self._links = Links(self._folder / "links")
        self._written: set[str] = set()
        self._unused: set[str] = set()
        """The files that this set-up has made, and has neither looked for nor read."""
        self._emptied: set[str] = set()
        """The files that the set-up has last opened to empty them. If it maps one, the checkpoint has its content."""
        self._missed: dict[str, str] = {}
        """The paths that the set-up has looked for in vain, with their sites."""
        self._process = os.getpid()
        self._is_worker = False
        self._parent_trains = mmap.mmap(-1, 1)
        self._earlier = before.versions(self.past, run, hides_caches=starts_over)
        self._protected = {str(folder) for path in self.past.stamps for folder in Path(path).parents}
        of_set_up = (
            entry for entry in self.past.entries if entry.save == SET_UP and entry.kind is Kind.ABSENT
        )
        self._set_up_folders = {entry.path for entry in of_set_up if entry.site.startswith(Use.FOLDER.name)}
        self._replay_folders: list[str] = []
        self._known = {entry.path for entry in self.past.entries} | self.past.stamps.keys()
        self._appended = {entry.path for entry in self.past.entries if entry.site.startswith(Use.APPEND.name)}
        self._sites = {
            entry.site: entry.path
            for entry in self.past.entries
            if entry.site and entry.rank == rank and self._is_hidden_or_own_folder(entry.path)
        }
        if self.past.has_trained or self.past.stamps:
            self.scratch = Scratch(f"{self._folder}/scratch-{attempt}-set-up", self._earlier)

    def _is_hidden_or_own_folder(self, path: str) -> bool:
        if path in self._earlier:
            return self._earlier[path] is None
        return self.past.has_trained and path in self._set_up_folders

    def install(self) -> base.Undo:
        global current
        current = self
        undo = contextlib.ExitStack()
        undo.callback(globals().update, current=None)
        undo.callback(calls.install(self))
        undo.callback(trackers.install(self._runs_again))
        self._ask_for_reads()
        self._adopt_open_files()
        os.register_at_fork(after_in_child=self._forked)
        atexit.register(self.remove_links)
        return undo.close

    def _adopt_open_files(self) -> None:
        """Follow the files that the script has opened for writing ahead of `resumer.start`."""
        paths = dict(_descriptors())
        console = {paths.get(1), paths.get(2)}
        paths = {
            fd: path for fd, path in paths.items() if path not in console and self.scope.could_cover(path)
        }
        for file in gc.get_objects() if any(map(os.path.isfile, paths.values())) else ():
            if type(file) in (io.TextIOWrapper, io.BufferedWriter):
                with contextlib.suppress(OSError, ValueError, KeyError):
                    if file.writable() and os.path.isfile(paths[file.fileno()]):
                        self._open[file.fileno()] = paths[file.fileno()]
                        self.opened(None, file.fileno(), file)

    def _runs_again(self) -> bool:
        return self.past.has_trained if self.phase is Phase.SET_UP else self.phase is not Phase.TRAINING

    # The phases

    def replay(self) -> None:
        """End the set-up. Call it once the files are as of the checkpoint."""
        self.flush()
        with calls.below():
            self.aliases |= self._links.all()
            self._before_replay = {path: history.content_stamp_of(path) for path in self.watched()}
            self._enter(Phase.REPLAY if self.journal else Phase.TRAINING)

    def train(self) -> list[str]:
        """Let writes be real from now on. Return the databases and mapped files that the replay has spoiled."""
        self.flush()
        with calls.below():
            self._enter(Phase.TRAINING)
            self._parent_trains[0] = 1
            if self.journal:
                self.journal.mark(0, self._held(), self.watched())
            for descriptor, path in _descriptors():
                if path.startswith(f"{self._folder}/scratch-"):
                    self._turn(
                        descriptor, known_as(path), Use.APPEND if _is_writable(descriptor) else Use.READ
                    )
                elif (
                    path == f"{self._open.get(descriptor)} (deleted)"
                    and self._open[descriptor] in self.past.stamps
                ):
                    self._turn(
                        descriptor, self._open[descriptor], Use.APPEND
                    )  # The rollback has replaced it.
            mapped = (mapping.path for mapping in mappings.writable())
            copies = [known_as(path) for path in mapped if path.startswith(f"{self._folder}/scratch-")]
            stamps = self._before_replay
            return copies + [path for path in stamps if history.content_stamp_of(path) != stamps[path]]

    def mark(self, save: int) -> None:
        """Note that the state is being captured for the save of this number."""
        self.flush()
        if self.journal and self.phase is Phase.TRAINING:
            with calls.below():
                self.journal.mark(save, self._held(), self.watched())

    def prove(self) -> None:
        """Discard all writes from now on, those to open files too."""
        self.flush()
        with calls.below():
            held = self._held()
            mappings.make_private(self._editable)
            self._enter(Phase.PROOF)
            for descriptor, path in _descriptors():
                if path in held and _is_writable(descriptor):
                    self._turn(descriptor, path, Use.APPEND)
            self._open.clear()
            for path in held:
                if self.journal:
                    self.journal.changed(path)

    def flush(self) -> None:
        trackers.flush()
        if self._editable:
            with calls.below():
                mappings.flush(self._editable)
        for file in list(self._objects):
            with contextlib.suppress(OSError, ValueError, RuntimeError):
                file.flush()

    def remove_scratch(self) -> None:
        """Remove what was discarded. Call it when all ranks train."""
        for folder in self._folder.glob("scratch-*"):
            shutil.rmtree(folder, ignore_errors=True)

    def _enter(self, phase: Phase) -> None:
        self.phase = phase
        root = f"{self._folder}/scratch-{self._attempt}-{phase.name.lower()}"
        self.scratch = None if phase is Phase.TRAINING else Scratch(root)
        self._ask_for_reads()

    def _ask_for_reads(self) -> None:
        in_set_up = self.phase is Phase.SET_UP
        paths = [*self.aliases, *self.stale, *(self._code.names if self._code else ())]
        if in_set_up:
            paths += [*self._known, *self._protected, *self._unused]
        has_no_link = any(os.path.isdir(new) and not os.path.islink(new) for new in self.aliases)
        calls.names = set(map(os.path.basename, paths))
        calls.links = self.scratch is not None
        calls.endings = configs.SUFFIXES if in_set_up else ()
        if self.phase in (Phase.REPLAY, Phase.PROOF) or has_no_link or len(calls.layers) > 1:
            calls.endings = ("",)

    def _turn(self, descriptor: int, path: str, use: Use) -> None:
        """Have an open descriptor lead to the file that the path now stands for."""
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):  # Its folder has gone since.
            real = self.scratch.to_change(path, use) if self.scratch else path
            if self.journal and not self.scratch and use is Use.APPEND:
                self.journal.changing(path, use, is_open=True)
            new = os.open(real, flags | (os.O_CREAT if use is Use.APPEND else 0), 0o666)
            if use is Use.APPEND:
                os.lseek(new, 0, os.SEEK_END)
                self._open[descriptor] = path
            else:
                os.lseek(new, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(new, descriptor, os.get_inheritable(descriptor))
            os.close(new)

    def _held(self) -> dict[str, bool]:
        """Return the files that are open for writing, each with whether it is only appended to."""
        held = {}
        watched = self.watched()
        for descriptor, path in list(self._open.items()):
            with contextlib.suppress(OSError):
                if path not in watched and os.path.samestat(os.fstat(descriptor), os.stat(path)):
                    held[path] = bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND)
        return held

    def watched(self) -> set[str]:
        """Return the databases and mapped files, which can only be compared."""
        mapped = (
            {mapping.path for mapping in mappings.writable()} & self._editable if self._editable else set()
        )
        return mapped | self._databases | {f"{path}-wal" for path in self._databases}

    def _forked(self) -> None:
        """Leave a loader's worker out: it runs ahead of the checkpoint, and what it writes is a cache."""
        if any(frame.f_globals.get("__name__") == "torch.utils.data.dataloader" for frame in frames.stack()):
            self._is_worker = True
            self._enter(Phase.TRAINING)

    # The calls

    def resolve(self, path: str, follow: bool = True, links: int = 0) -> str:
        if self.phase in (Phase.SET_UP, Phase.REPLAY) and self._parent_trains[0]:
            self._enter(Phase.TRAINING)  # This is a child that was forked earlier.
        return super().resolve(path, follow, links)

    def route(self, path: str, use: Use) -> str:
        if use in (Use.READ, Use.LOOK):
            return self._to_read(path, use)
        is_large = use is Use.EDIT and os.path.isfile(path) and os.path.getsize(path) > history.LARGE_BYTES
        if is_large and self.find(path) == path:  # Most likely it is a data set, which is not worth its copy.
            self.changing(path, Use.DATABASE)
            return path
        if self.phase is Phase.SET_UP and use is not Use.TOUCH and self._covers(path, use):
            path = self._alias(path, use)
        if self.phase is Phase.SET_UP and use is Use.FOLDER and path in self._set_up_folders:
            self._set_up_folders.remove(path)
            if self.scratch and self.find(path) == path and os.path.isdir(path):
                return self.scratch.unused()  # It was not there when this call was first made.
        is_made_again = use in (Use.CREATE, Use.FOLDER) and path in self.past.stamps
        if self.phase is Phase.REPLAY and self.scratch and is_made_again and not self.scratch.has(path):
            if os.path.isdir(path):  # It was not there when this code first ran.
                return self.scratch.unused()
            self.scratch.hide(path)
        return super().route(path, use)

    def _to_read(self, path: str, use: Use) -> str:
        found = self.find(path)
        if self._code and (found == path or not (self.scratch and self.scratch.has(path))):
            found = self._code.to_read(path, in_set_up=self.phase is Phase.SET_UP) or found
        if self.phase is Phase.SET_UP and use is Use.READ and path not in self._known:
            configs.note_read(found)
            self._note_use(path)
        if self.phase in (Phase.REPLAY, Phase.TRAINING) and self.stale.get(path) not in (
            None,
            history.stamp_of(path),
        ):
            self.on_stale_read(path)
        return found

    def _note_use(self, path: str) -> None:
        if self.journal and path in self._unused:
            self._unused.remove(path)
            self.journal.used(path)

    def discards(self, path: str, use: Use) -> bool:
        if self.scratch is None:
            return False
        is_new_folder = (
            use is Use.FOLDER and not os.path.lexists(path) and os.path.isdir(os.path.dirname(path))
        )
        if is_new_folder and self.phase is not Phase.PROOF and not self.scratch.has(path):
            self._replay_folders += [path] * (self.phase is Phase.REPLAY)
            return False  # Training may go on to use it.
        if self.phase is Phase.SET_UP:
            is_logged_again = use is Use.APPEND and path in self._appended and path not in self._written
            is_output = path in self._earlier or path in self.past.stamps or path in self._protected
            is_in_scratch = self.scratch.has(path) or not os.path.isdir(os.path.dirname(path))
            found = is_output or is_in_scratch or (is_logged_again and os.path.exists(path))
        elif self.phase is Phase.REPLAY and use is Use.EDIT and path not in self.past.stamps:
            found = self.scratch.has(path) or not os.path.exists(path)  # Training may keep a mapping of it.
        else:
            found = True
        if found:
            calls.names.add(os.path.basename(path))
        return found and self._covers(path, use)

    def remove(self, path: str, *, is_folder: bool) -> bool:
        if self.phase is Phase.REPLAY and path in self.past.stamps and not os.path.lexists(self.find(path)):
            return True  # This code removed it when it first ran.
        return super().remove(path, is_folder=is_folder)

    def rename(self, old: str, new: str) -> None:
        if self._code and not self.discards(new, Use.REMOVE):
            self._code.written(new)
        is_draft = old in self._written or self.scope.is_temporary(old)
        if self.scratch and not is_draft and self.discards(new, Use.REMOVE):
            calls.names.add(os.path.basename(old))
            self.scratch.rename(old, new)  # Moved into the scratch folder, a real file would be lost.
            return
        super().rename(old, new)
        for descriptor, path in list(self._open.items()):
            if f"{path}/".startswith(f"{old}/"):
                self._open[descriptor] = new + path.removeprefix(old)
                self.changing(self._open[descriptor], Use.APPEND)

    def changing(self, path: str, use: Use) -> None:
        if self._code and use is not Use.TOUCH:
            self._code.written(path, is_removed=use is Use.REMOVE)
        configs.note_written(path, in_set_up=self.phase is Phase.SET_UP)
        if not self._covers(path, use):
            return
        if use is Use.WRITE or use is Use.REMOVE:
            self.stale.pop(path, None)
        if not self.journal or is_special(path) or self._is_worker:
            return
        if use is Use.DATABASE:
            if path not in self._databases and self.phase is Phase.REPLAY:
                self._before_replay[path] = history.content_stamp_of(path)
            elif path not in self._databases and self.phase is not Phase.SET_UP:
                self.journal.watch(path)
            self._databases.add(path)
        elif self.phase is Phase.SET_UP:
            self._written.add(path)
            if use is Use.WRITE:
                self._emptied.add(path)
            elif use is Use.EDIT:
                self._emptied.discard(path)
            site = self.scope.site(path, use)
            if site and path not in self._known:
                self.journal.changing(path, use, site=site)
                if use is not Use.FOLDER:
                    self._unused.add(path)
                    calls.names.add(os.path.basename(path))
                if path in self._missed:
                    self._note_use(path)
        elif not (use in (Use.CREATE, Use.FOLDER) and os.path.lexists(path)):
            site = self._missed.get(path, "") if use is Use.FOLDER else ""
            self.journal.changing(path, use, site=site, is_open=path in self._open.values())

    def changed(self, path: str) -> None:
        if self.journal and path not in self._open.values() and self.find(path) == path:
            self.journal.changed(path)

    def opened(self, path: str | None, descriptor: int, file: IO[Any] | None = None) -> None:
        path = path and self.aliases.get(path, path)
        if path and os.path.isfile(self.find(path)) and self._covers(path, Use.APPEND):
            self._open[descriptor] = path
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_RDWR and path not in self._emptied:
                self._editable.add(path)
        elif path:
            self._open.pop(descriptor, None)
        elif file and descriptor in self._open:
            self._objects.add(file)
            calls.report_closing(file)

    def closed(self, descriptor: int) -> None:
        path = self._open.pop(descriptor, None)
        if path:
            self.changed(path)

    def _covers(self, path: str, use: Use) -> bool:
        return self.scope.covers(path, use, in_set_up=self.phase is Phase.SET_UP)

    # Names that differ in each attempt

    def _alias(self, path: str, use: Use) -> str:
        """Return the output that this place in the set-up made in an earlier attempt, if it now makes another."""
        site = self.scope.site(path, use) if self._sites and use is not Use.REMOVE else ""
        first = self._first_name(path, site, is_folder=use is Use.FOLDER)
        if not first:
            return path
        if use is Use.FOLDER:
            if not os.path.isdir(os.path.dirname(path)):  # It may be about to get an alias too.
                raise error(errno.ENOENT, path)
            self._links.add(path, first)
        self.aliases[path] = first
        self._ask_for_reads()
        return first

    def missed(self, given: object) -> bool:
        """Link a folder that the set-up names, but only training makes, as Lightning's for its checkpoints."""
        is_early = self.phase is Phase.SET_UP and len(self._missed) < _MAX_MISSED
        if not is_early or not isinstance(given, (str, os.PathLike)):
            return False
        path = self.resolve(os.path.abspath(given))
        # The link may have led here, to the first name. If training makes that again, its site must be the same.
        site = next((site for site, first in self._sites.items() if first == path), None)
        site = self._missed.setdefault(path, site or self.scope.site(path, Use.LOOK))
        first = self._first_name(path, site, is_folder=True)
        if not first or os.path.lexists(path):
            return False
        os.makedirs(os.path.dirname(path), exist_ok=True)
        self._links.add(path, first)
        return True

    def _first_name(self, path: str, site: str, *, is_folder: bool) -> str | None:
        first = self._sites.get(site)
        if not first or path in self._known or os.path.isdir(first) != is_folder:
            return None
        if (
            Path(first).parent.parent != Path(path).parent.parent
        ):  # Only the folder for the day may differ too.
            return None
        is_visible = first not in self._earlier  # This set-up may skip making it, which shifts the sites.
        if is_visible and _without_numbers(first) != _without_numbers(path):
            return None
        is_users_choice = any(
            os.path.basename(path) in word.replace("=", "/").split("/") for word in sys.argv
        )
        return None if is_users_choice else first

    def remove_links(self) -> None:
        """Remove this attempt's links, and the folders that code which ran again has made for nothing."""
        journal = self.journal
        for folder in reversed(self._replay_folders) if os.getpid() == self._process else ():
            with calls.below(), contextlib.suppress(OSError):
                os.rmdir(folder)
        if journal and self._rank == 0 and os.getpid() == self._process:
            with calls.below():
                self._links.remove(
                    lambda path: path in self._known or path in self._written or journal.has(path)
                )


def _without_numbers(path: str) -> str:
    return re.sub(r"\d+", "", path)


def is_special(path: str) -> bool:
    """Return whether the path is a pipe, a socket or a device."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def _descriptors() -> Iterator[tuple[int, str]]:
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            yield int(name), os.readlink(f"/proc/self/fd/{name}")


def _is_writable(descriptor: int) -> bool:
    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
