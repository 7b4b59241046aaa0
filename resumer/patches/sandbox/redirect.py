"""Send Python's file functions, and the compiled savers that training scripts use, through an overlay."""

from __future__ import annotations

import builtins
import contextlib
import errno
import functools
import io
import os
import pathlib
import posix
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

from resumer.patches import after_import, base
from resumer.patches.sandbox.overlay import Overlay, Use

# For each function, the position and name of each argument that is a path, and what is done with it.
_Paths = Sequence[tuple[int, str, Use]]
_OS: dict[str, _Paths] = {
    **dict.fromkeys(("stat", "access", "listdir", "listxattr", "getxattr"), ((0, "path", Use.READ),)),
    **dict.fromkeys(("lstat", "readlink"), ((0, "path", Use.READ_LINK),)),
    **dict.fromkeys(
        ("chmod", "chown", "utime", "truncate", "setxattr", "removexattr"), ((0, "path", Use.EDIT),)
    ),
    **dict.fromkeys(("unlink", "remove", "mkfifo"), ((0, "path", Use.ENTRY),)),
    "chdir": ((0, "path", Use.ENTER),),
    "mkdir": ((0, "path", Use.CREATE),),
    "link": ((0, "src", Use.EDIT), (1, "dst", Use.CREATE)),
    "symlink": ((1, "dst", Use.CREATE),),
}
_COMPILED: dict[str, dict[str, _Paths]] = {
    "torch.serialization": {"save": ((1, "f", Use.WRITE),), "load": ((0, "f", Use.READ),)},
    "torch.jit._script": {"RecursiveScriptModule.save": ((1, "f", Use.WRITE),)},
    "torch.jit._serialization": {"load": ((0, "f", Use.READ),)},
    "safetensors": {
        "serialize_file": ((1, "filename", Use.WRITE),),
        "safe_open": ((0, "filename", Use.READ),),
    },
    "tokenizers": {"Tokenizer.save": ((1, "path", Use.WRITE),)},
}


def install(overlay: Overlay) -> base.Undo:
    """A compiled saver is redirected as its module is imported. Of those before, only torch's are."""
    paths, undo = _Redirector(overlay), contextlib.ExitStack()
    functions = {name: paths.wrap(getattr(os, name), how) for name, how in _OS.items() if hasattr(os, name)}
    functions |= {"open": paths.open, "scandir": paths.scandir, "rmdir": paths.rmdir}
    functions |= dict.fromkeys(("rename", "replace"), paths.rename)
    for name, function in functions.items():
        undo.callback(base.replace_function(os, name, function))
    plain_open = io.open

    def open_file(*args: Any, opener: Any = None, **keywords: Any) -> Any:
        if len(args) < 8:  # With an opener the file keeps the name that the script gave.
            keywords["opener"] = opener or (lambda path, flags: paths.open(path, flags, 0o666))
        return plain_open(*args, **keywords)

    undo.callback(base.replace_function(io, "open", open_file))
    undo.callback(base.replace_function(builtins, "open", open_file))
    everything: dict[str, Any] = {**functions, "open": open_file}
    if accessor := getattr(pathlib, "_normal_accessor", None):  # Python 3.10 holds on to the originals.
        for name, function in everything.items():
            if hasattr(accessor, name):
                undo.callback(base.replace(accessor, name, function))
    for name in _COMPILED:
        undo.callback(after_import.install(name, functools.partial(_redirect_savers, paths, undo)))
    return undo.close


class _Redirector:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    def real(self, given: Any, use: Use, folder: int | None = None, follow: bool = True) -> Any:
        """Anything but a path, such as a descriptor or an open file, is passed on as it is."""
        if not isinstance(given, (str, bytes, os.PathLike)) or not (path := os.fsdecode(given)):
            return given
        start = "/" if path.startswith("/") else os.getcwd() if folder is None else _name_of(folder)
        path = self._overlay.real(start, path, use, follow)
        return os.fsencode(path) if isinstance(given, bytes) else path

    def wrap(self, function: Callable[..., Any], how: _Paths) -> Callable[..., Any]:
        @functools.wraps(function, updated=())
        def redirected(*given: Any, **keywords: Any) -> Any:
            args = list(given) if given or keywords else ["."]  # `os.listdir()`
            for position, name, use in how:
                folder = keywords.get(f"{name}_dir_fd", keywords.get("dir_fd"))
                follow = keywords.get("follow_symlinks", True)
                if position < len(args):
                    args[position] = self.real(args[position], use, folder, follow)
                elif name in keywords:
                    keywords[name] = self.real(keywords[name], use, folder, follow)
            return function(*args, **keywords)

        return redirected

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        if flags & os.O_EXCL and flags & os.O_CREAT:
            use = Use.CREATE
        elif flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC):
            use = Use.WRITE if flags & os.O_TRUNC else Use.EDIT
        else:
            use = Use.READ
        return posix.open(self.real(path, use, dir_fd, not flags & os.O_NOFOLLOW), flags, mode)

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        found = self.real(path, Use.READ_LINK, dir_fd)
        is_folder = stat.S_ISDIR(posix.lstat(found).st_mode)
        if not is_folder or posix.listdir(found):
            number = errno.ENOTEMPTY if is_folder else errno.ENOTDIR
            raise OSError(number, os.strerror(number), path)
        entry = self.real(path, Use.ENTRY, dir_fd)
        (posix.unlink if stat.S_ISLNK(posix.lstat(entry).st_mode) else posix.rmdir)(entry)

    def rename(
        self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
    ) -> None:
        old, new = self.real(src, Use.READ_LINK, src_dir_fd), self.real(dst, Use.READ_LINK, dst_dir_fd)
        with contextlib.suppress(FileNotFoundError):  # Either may be a link that stands for a folder.
            if old != new and all(stat.S_ISDIR(posix.lstat(each).st_mode) for each in (old, new)):
                self.rmdir(dst, dir_fd=dst_dir_fd)
        posix.rename(self.real(src, Use.ENTRY, src_dir_fd), self.real(dst, Use.ENTRY, dst_dir_fd))

    def scandir(self, path: Any = ".") -> _Listing:
        path = "." if path is None else path
        real = self.real(".", Use.READ, path) if isinstance(path, int) else self.real(path, Use.READ)
        shown = "" if isinstance(path, int) else os.fspath(path)
        locate = functools.partial(self._overlay.real, os.fsdecode(real))
        with posix.scandir(real) as entries:
            return _Listing([_Entry(each, os.path.join(shown, each.name), locate) for each in entries])


def _name_of(descriptor: int) -> str:
    return posix.readlink(f"/proc/self/fd/{descriptor}")


class _Entry:
    """An `os.DirEntry` under the path that the script knows."""

    def __init__(self, real: os.DirEntry[Any], path: Any, locate: Callable[[str, Use], str]) -> None:
        self._real, self._locate, self.name, self.path = real, locate, real.name, path

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return posix.lstat(
            self._locate(os.fsdecode(self.name), Use.READ if follow_symlinks else Use.READ_LINK)
        )

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, False, plain=False)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks, plain=self._real.is_dir(follow_symlinks=False))

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks, plain=self._real.is_file(follow_symlinks=False))

    def _is(self, kind: Callable[[int], bool], follow: bool, plain: bool) -> bool:
        try:
            return kind(self.stat(follow_symlinks=follow).st_mode) if self._real.is_symlink() else plain
        except FileNotFoundError:
            return False


class _Listing(contextlib.AbstractContextManager["_Listing"]):
    """What `os.scandir` returns."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[_Entry]:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *error: object) -> None:
        self._entries = iter(())

    __exit__ = close


def _redirect_savers(paths: _Redirector, undo: contextlib.ExitStack, module: ModuleType) -> None:
    """A saver that has moved is left alone, and Landlock then refuses its writes."""
    for dotted, how in _COMPILED[module.__name__].items():
        *owners, name = dotted.split(".")
        with contextlib.suppress(AttributeError, TypeError):
            owner = functools.reduce(getattr, owners, module)
            plain = getattr(owner, name)
            package = sys.modules[module.__name__.rpartition(".")[0] or module.__name__]
            replace = base.replace if owners else base.replace_function
            for each in {owner, *[package] * (vars(package).get(name) is plain)}:  # as `torch.save`
                undo.callback(replace(each, name, paths.wrap(plain, how)))
