"""Send Python's file functions, and the compiled savers that training scripts use, through layers.

Each replacement hands its call to the topmost layer that is not at work on this thread, and then calls itself again.
Below the last layer is the plain function. A read that no layer has asked for goes there at once.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import glob
import importlib.machinery
import io
import os
import pathlib
import posix
import sys
import sysconfig
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from stat import S_ISDIR, S_ISLNK, S_ISREG
from types import ModuleType
from typing import Any

from resumer.cpython.frames import is_library_file
from resumer.files.layer import Layer
from resumer.files.scratch import Use, known_as
from resumer.patches import after_import, base
from resumer.rundir import files

names: set[str] = set()
"""The layers see the reads of files with these names."""
endings: tuple[str, ...] = ()
"""They also see the reads of paths that end so. With an empty ending they see all."""
links = False
"""They also see the reads of links, which may lead to any file."""

# For each function, the position and name of each argument that is a path, and what is done with it.
_Paths = Sequence[tuple[int, str, Use]]
_OS: dict[str, _Paths] = {
    **dict.fromkeys(
        ("stat", "lstat", "readlink", "access", "chdir", "listxattr", "getxattr"), ((0, "path", Use.LOOK),)
    ),
    **dict.fromkeys(("chmod", "chown", "utime", "setxattr", "removexattr"), ((0, "path", Use.TOUCH),)),
    "truncate": ((0, "path", Use.EDIT),),
    "mkdir": ((0, "path", Use.FOLDER),),
    "mkfifo": ((0, "path", Use.CREATE),),
    "link": ((0, "src", Use.TOUCH), (1, "dst", Use.CREATE)),
    "symlink": ((1, "dst", Use.CREATE),),
}
_SAFETENSORS: dict[str, _Paths] = {
    "serialize_file": ((1, "filename", Use.WRITE),),
    "safe_open": ((0, "filename", Use.READ),),
}
COMPILED: dict[str, dict[str, _Paths]] = {
    "torch.serialization": {"save": ((1, "f", Use.WRITE),), "load": ((0, "f", Use.READ),)},
    "torch.jit._script": {"RecursiveScriptModule.save": ((1, "f", Use.WRITE),)},
    "torch.jit._serialization": {"load": ((0, "f", Use.READ),)},
    # `safetensors.safe_open` is a class, which libraries may use as a type.
    "safetensors": {"serialize_file": _SAFETENSORS["serialize_file"]},
    "safetensors.torch": _SAFETENSORS,
    "tokenizers": {"Tokenizer.save": ((1, "path", Use.WRITE),)},
    "sqlite3.dbapi2": {"connect": ((0, "database", Use.DATABASE),)},
}
_OWN_OPEN = {"tarfile": "bltn_open", "bz2": "_builtin_open", "tokenize": "_builtin_open"}
"""The modules that have taken `open` for themselves as they were imported."""
_ABOVE_PYTHON = frozenset(
    str(folder)
    for name in ("stdlib", "purelib")
    for folder in (pathlib.Path(sysconfig.get_path(name)) / "_").parents
)
"""No run has made these folders, and `inspect` looks at them once for each module."""
_READING = frozenset({"r", "rb", "rt"})
layers: list[Layer] = []
"""From the bottom to the top."""


class _Thread(threading.local):
    busy = 0
    """How many layers are at work."""


_thread = _Thread()


def install(layer: Layer) -> base.Undo:
    """Put a layer on top of the others."""
    undo = contextlib.ExitStack()
    if not layers:
        _replace_functions(undo)
    layers.append(layer)
    undo.callback(layers.remove, layer)
    return undo.close


@contextlib.contextmanager
def below() -> Iterator[None]:
    """Have this thread's calls pass over the topmost layer."""
    _thread.busy += 1
    try:
        yield
    finally:
        _thread.busy -= 1


def _top() -> Layer | None:
    return layers[-1 - _thread.busy] if _thread.busy < len(layers) else None


def _is_asked_for(path: Any) -> bool:
    try:
        path = os.fspath(path)
        if path in _ABOVE_PYTHON:
            return False
        if path.rpartition("/")[2] in names or (path.endswith(endings) and not is_library_file(path)):
            return True
        return links and S_ISLNK(posix.lstat(path).st_mode)
    except (TypeError, ValueError, OSError):
        return isinstance(path, bytes)


def _resolve(layer: Layer, given: Any, folder: int | None = None, follow: bool = True) -> str | None:
    """Return None for anything but a path, such as a descriptor or an open file."""
    path = os.fsdecode(given) if isinstance(given, (str, bytes, os.PathLike)) else ""
    if path and not path.startswith("/"):
        if folder is None:
            path = f"{known_as(os.getcwd())}/{path}"
        else:
            path = f"{layer.folders.get(folder) or os.readlink(f'/proc/self/fd/{folder}')}/{path}"
    return layer.resolve(path, follow) if path else None


def _choose(layer: Layer, given: Any, path: str, real: str) -> Any:
    """Keep the script's own path where that leads to the same file, so that errors show it."""
    if real == path and not layer.scratch and not layer.aliases:
        return given
    return os.fsencode(real) if isinstance(given, bytes) else real


def _on_paths(plain: Callable[..., Any], how: _Paths, follows: bool = True) -> Callable[..., Any]:
    only_reads = how[0][2] in (Use.READ, Use.LOOK)

    def call(*given: Any, **keywords: Any) -> Any:
        try:
            if only_reads and given and not _is_asked_for(given[0]):
                return plain(*given, **keywords)
            return call_through_layer(*given, **keywords)
        except FileExistsError as error:
            with (
                below()
            ):  # The layers' own look may have cached that it is absent, which would fail `makedirs`.
                files.exists_now(error.filename2 or error.filename or "/")
            raise
        except FileNotFoundError:
            layer = _top()
            with below():
                is_found = layer and given and how[0][2] is Use.LOOK and layer.missed(given[0])
            if not is_found:
                raise
        return call_through_layer(*given, **keywords)

    def call_through_layer(*given: Any, **keywords: Any) -> Any:
        layer = _top()
        if layer is None:
            return plain(*given, **keywords)
        args = dict(enumerate(given))
        with below(), contextlib.ExitStack() as afterwards:
            for position, name, use in how:
                holder: Any = args if position in args else keywords
                key = position if position in args else name
                follow = keywords.get("follow_symlinks", follows and use not in (Use.CREATE, Use.FOLDER))
                folder = keywords.get(f"{name}_dir_fd", keywords.get("dir_fd"))
                path = _resolve(layer, holder.get(key), folder, follow)
                if path and use is Use.DATABASE:  # Its name need not be a path.
                    layer.changing(path, use)
                elif path:
                    holder[key] = _choose(layer, holder[key], path, layer.route(path, use))
                if path and not only_reads:
                    afterwards.callback(layer.changed, path)
            return call(*args.values(), **keywords)

    return functools.update_wrapper(call, plain, updated=())


def _use_of(flags: int) -> Use:
    if flags & os.O_EXCL and flags & os.O_CREAT:
        return Use.CREATE
    if flags & os.O_TRUNC:
        return Use.WRITE
    if flags & os.O_APPEND:
        return Use.APPEND
    return Use.EDIT if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT) else Use.READ


def _past_cache(open_: Callable[..., int], path: Any, flags: int, mode: int, folder: int | None) -> int:
    """Open a file that another node may have made since a layer looked for it. FUSE then refuses to create it."""
    try:
        return open_(path, flags, mode, dir_fd=folder)
    except FileExistsError:
        if flags & os.O_EXCL or folder is not None or not files.exists_now(path):
            raise
    return open_(path, flags, mode)


def _replace_functions(undo: contextlib.ExitStack) -> None:
    plain: Any = ModuleType("os")
    vars(plain).update(vars(os))
    plain_open = io.open

    def open_descriptor(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
        layer = _top()
        use = _use_of(flags)
        if layer is None or (use is Use.READ and not _is_asked_for(path)):
            return plain.open(path, flags, mode, dir_fd=dir_fd)
        with below():
            known = _resolve(layer, path, dir_fd, use is not Use.CREATE and not flags & os.O_NOFOLLOW)
            real = _choose(layer, path, known, layer.route(known, use)) if known else path
            try:
                descriptor = _past_cache(open_descriptor, real, flags, mode, dir_fd)
            except OSError:
                if known and use is not Use.READ:
                    layer.changed(known)
                raise
            if known and use is not Use.READ:
                layer.opened(known, descriptor)
            elif known and S_ISDIR(os.fstat(descriptor).st_mode):
                layer.folders[descriptor] = known
            return descriptor

    def open_file(file: Any, mode: str = "r", *args: Any, **keywords: Any) -> Any:
        if mode in _READING and not _is_asked_for(file):
            return plain_open(file, mode, *args, **keywords) if args or keywords else plain_open(file, mode)
        if len(args) < 6 and not keywords.get(
            "opener"
        ):  # With one, the file keeps the name that it was given.
            keywords["opener"] = lambda path, flags: open_descriptor(path, flags, 0o666)
        opened = plain_open(file, mode, *args, **keywords)
        layer = _top()
        if layer and mode not in _READING:
            layer.opened(None, opened.fileno(), opened)
        return opened

    def close(fd: int) -> None:
        for layer in layers:
            layer.folders.pop(fd, None)
        plain.close(fd)
        _tell_closed(fd)

    def remove(path: Any, *, dir_fd: int | None = None, is_folder: bool = False) -> None:
        layer = _top()
        with below(), contextlib.ExitStack() as afterwards:
            known = _resolve(layer, path, dir_fd, follow=False) if layer else None
            if not layer or not known:
                (plain.rmdir if is_folder else plain.unlink)(path, dir_fd=dir_fd)
            elif not layer.remove(known, is_folder=is_folder):
                afterwards.callback(layer.changed, known)
                remove(_choose(layer, path, known, known), dir_fd=dir_fd, is_folder=is_folder)

    def rename(src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
        layer = _top()
        with below():
            old = _resolve(layer, src, src_dir_fd, follow=False) if layer else None
            new = _resolve(layer, dst, dst_dir_fd, follow=False) if layer else None
            if layer and old and new:
                layer.rename(old, new)
            else:
                plain.rename(src, dst, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)

    def listdir(path: Any = None) -> Any:
        layer = _top()
        if layer is None:
            return plain.listdir(path)
        with below():
            folder = _folder(layer, path)
            if not folder or not layer.scratch:
                return listdir(folder or path)
            found = layer.scratch.names(folder)
            return [os.fsencode(name) for name in found] if isinstance(path, bytes) else found

    def scandir(path: Any = None) -> Any:
        if not any(layer.scratch or layer.aliases for layer in layers[: len(layers) - _thread.busy]):
            return plain.scandir(path)
        found = listdir(path)
        with contextlib.suppress(OSError):
            if "" not in endings and names.isdisjoint(found) and found == plain.listdir(path):
                return plain.scandir(path)
        return _Listing([_Entry("." if path is None else path, name) for name in found])

    functions = {
        name: _on_paths(getattr(os, name), how, follows=name not in ("lstat", "readlink"))
        for name, how in _OS.items()
    }
    functions |= {"open": open_descriptor, "close": close, "listdir": listdir, "scandir": scandir}
    functions |= {"rename": rename, "replace": rename, "remove": remove, "unlink": remove}
    functions["rmdir"] = functools.partial(remove, is_folder=True)
    for name, function in functions.items():
        undo.callback(base.replace_function(os, name, function))
    for module in (io, builtins):
        undo.callback(base.replace_function(module, "open", open_file))
    for module_name, name in _OWN_OPEN.items():
        if module_name in sys.modules:
            undo.callback(base.replace(sys.modules[module_name], name, io.open))
    accessor = getattr(pathlib, "_normal_accessor", None)  # Python 3.10 holds on to the originals.
    for name, function in {**functions, "open": open_file}.items():
        if hasattr(accessor, name):
            undo.callback(base.replace(accessor, name, function))
    globber = getattr(glob, "_StringGlobber", None)  # So does the `Path.glob` of Python 3.13.
    for name in ("scandir", "lstat"):
        if isinstance(getattr(globber, name, None), type(len)):
            undo.callback(base.replace(globber, name, staticmethod(functions[name])))
    undo.callback(base.replace_function(io, "open_code", _on_paths(io.open_code, [(0, "path", Use.READ)])))
    locate = _on_paths(os.fspath, [(0, "path", Use.READ)])

    def get_filename(loader: Any, name: str | None = None) -> Any:
        """Return the file of a module that is loaded by its path, as a configuration may be."""
        is_ours = _is_asked_for(loader.path) and os.path.realpath(loader.path) != locate(loader.path)
        return locate(loader.path) if is_ours else loader.path

    undo.callback(base.replace(importlib.machinery.SourceFileLoader, "get_filename", get_filename))
    for name in COMPILED:
        undo.callback(after_import.install(name, functools.partial(_replace_savers, undo)))
    undo.callback(after_import.install("h5py._hl.files", functools.partial(_watch_hdf5, undo)))


def raw_file(file: Any) -> Any:
    """Return the unbuffered file beneath a text file or a buffered one."""
    buffered = getattr(file, "buffer", file)
    return getattr(buffered, "raw", buffered)


def report_closing(file: Any) -> None:
    """Have a file object tell the topmost layer when it is closed, which it does without `os.close`."""
    raw = raw_file(file)
    reference = weakref.ref(raw)  # A cycle would keep the file open after its last use.
    descriptor = raw.fileno()
    close_plainly = io.FileIO.close  # At exit this module's globals may be gone.
    is_finalizing = sys.is_finalizing

    def close() -> None:
        living = reference()
        if living is not None and not living.closed:
            close_plainly(living)
            if not is_finalizing():
                _tell_closed(descriptor)

    raw.close = close


def _tell_closed(descriptor: int) -> None:
    layer = _top()
    if layer:
        with below():
            layer.closed(descriptor)


def _folder(layer: Layer, path: Any) -> str | None:
    """Return the folder that is to be listed, if the layer may have a say in that."""
    if not layer.scratch and (not layer.aliases or isinstance(path, (int, bytes))):
        return None
    return _resolve(layer, ".", path) if path is None or isinstance(path, int) else _resolve(layer, path)


class _Entry:
    """An `os.DirEntry` under the path that the script knows."""

    def __init__(self, folder: Any, name: Any) -> None:
        self._descriptor = folder if isinstance(folder, int) else None
        self.name = name
        self.path = name if isinstance(folder, int) else os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, dir_fd=self._descriptor, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def _is(self, kind: Callable[[int], bool], *, follow_symlinks: bool = True) -> bool:
        try:
            return kind(self.stat(follow_symlinks=follow_symlinks).st_mode)
        except FileNotFoundError:
            return False

    is_dir = functools.partialmethod(_is, S_ISDIR)
    is_file = functools.partialmethod(_is, S_ISREG)
    is_symlink = functools.partialmethod(_is, S_ISLNK, follow_symlinks=False)
    is_junction = functools.partialmethod(_is, lambda _: False)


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


def _watch_hdf5(undo: contextlib.ExitStack, module: Any) -> None:
    """Treat an HDF5 file as a database, unless it is only read."""
    plain = module.make_fid
    watching = _on_paths(plain, [(0, "name", Use.DATABASE)])

    def make_fid(name: Any, mode: str, *more: Any, **options: Any) -> Any:
        return (plain if mode == "r" else watching)(name, mode, *more, **options)

    undo.callback(base.replace(module, "make_fid", make_fid))


def _replace_savers(undo: contextlib.ExitStack, module: ModuleType) -> None:
    """Replace a module's compiled savers. One that has moved is left alone."""
    for dotted, how in COMPILED[module.__name__].items():
        *owners, name = dotted.split(".")
        with contextlib.suppress(AttributeError, TypeError):
            owner = functools.reduce(getattr, owners, module)
            plain = getattr(owner, name)
            package = sys.modules[module.__name__.rpartition(".")[0] or module.__name__]
            replace = base.replace if owners else base.replace_function
            for each in {owner, *[package] * (vars(package).get(name) is plain)}:  # as `torch.save`
                undo.callback(replace(each, name, _on_paths(plain, how)))
