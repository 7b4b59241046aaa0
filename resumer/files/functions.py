"""Replace the file functions with ones that go through the layers, as `calls.py` describes.

Those are Python's own, and the compiled ones that save and load files, such as `torch.save`.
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
import sys
from collections.abc import Callable
from stat import S_ISDIR
from types import ModuleType
from typing import Any

from resumer.files import calls, listing
from resumer.files.layer import Layer
from resumer.files.scratch import Use
from resumer.patches import base
from resumer.rundir import files

_OS: dict[str, calls.Paths] = {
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
_OWN_OPEN = {"tarfile": "bltn_open", "bz2": "_builtin_open", "tokenize": "_builtin_open"}
"""The modules that have taken `open` for themselves as they were imported."""
_READING = frozenset({"r", "rb", "rt"})

Functions = dict[str, Callable[..., Any]]
_SAFETENSORS: dict[str, calls.Paths] = {
    "serialize_file": ((1, "filename", Use.WRITE),),
    "safe_open": ((0, "filename", Use.READ),),
}
COMPILED: dict[str, dict[str, calls.Paths]] = {
    "torch.serialization": {"save": ((1, "f", Use.WRITE),), "load": ((0, "f", Use.READ),)},
    "torch.jit._script": {"RecursiveScriptModule.save": ((1, "f", Use.WRITE),)},
    "torch.jit._serialization": {"load": ((0, "f", Use.READ),)},
    # `safetensors.safe_open` is a class, which libraries may use as a type.
    "safetensors": {"serialize_file": _SAFETENSORS["serialize_file"]},
    "safetensors.torch": _SAFETENSORS,
    "tokenizers": {"Tokenizer.save": ((1, "path", Use.WRITE),)},
    "sqlite3.dbapi2": {"connect": ((0, "database", Use.DATABASE),)},
}


def install(layer: Layer) -> base.Undo:
    """Put a layer on top of the others."""
    undo = contextlib.ExitStack()
    if not calls.layers:
        _replace_all(undo)
    calls.layers.append(layer)
    undo.callback(calls.layers.remove, layer)
    return undo.close


def _replace_all(undo: contextlib.ExitStack) -> None:
    plain: Any = ModuleType("os")
    vars(plain).update(vars(os))
    functions = {
        name: calls.on_paths(getattr(os, name), how, follows=name not in ("lstat", "readlink"))
        for name, how in _OS.items()
    }
    of_descriptors, open_file = _opening(plain, io.open)
    functions |= of_descriptors | _removing(plain) | listing.functions(plain)
    for name, function in functions.items():
        undo.callback(base.replace_function(os, name, function))
    for module in (io, builtins):
        undo.callback(base.replace_function(module, "open", open_file))
    _replace_kept_originals(undo, {**functions, "open": open_file})
    _replace_in_imports(undo)
    _replace_compiled(undo)


def _replace_kept_originals(undo: contextlib.ExitStack, functions: Functions) -> None:
    """Replace the originals that modules of the standard library have taken for themselves."""
    for module_name, name in _OWN_OPEN.items():
        if module_name in sys.modules:
            undo.callback(base.replace(sys.modules[module_name], name, io.open))
    accessor = getattr(pathlib, "_normal_accessor", None)  # Python 3.10 holds on to the originals.
    for name, function in functions.items():
        if hasattr(accessor, name):
            undo.callback(base.replace(accessor, name, function))
    globber = getattr(glob, "_StringGlobber", None)  # So does the `Path.glob` of Python 3.13.
    for name in ("scandir", "lstat"):
        if isinstance(getattr(globber, name, None), type(len)):
            undo.callback(base.replace(globber, name, staticmethod(functions[name])))


def _replace_in_imports(undo: contextlib.ExitStack) -> None:
    undo.callback(
        base.replace_function(io, "open_code", calls.on_paths(io.open_code, [(0, "path", Use.READ)]))
    )
    locate = calls.on_paths(os.fspath, [(0, "path", Use.READ)])

    def get_filename(loader: Any, name: str | None = None) -> Any:
        """Return the file of a module that is loaded by its path, as a configuration may be."""
        is_ours = calls.is_asked_for(loader.path) and os.path.realpath(loader.path) != locate(loader.path)
        return locate(loader.path) if is_ours else loader.path

    undo.callback(base.replace(importlib.machinery.SourceFileLoader, "get_filename", get_filename))


def _opening(plain: Any, plain_open: Any) -> tuple[Functions, Callable[..., Any]]:
    """Return the replacements for `os.open` and `os.close`, and the one for `open`."""

    def open_descriptor(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
        layer = calls.top()
        use = _use_of(flags)
        if layer is None or (use is Use.READ and not calls.is_asked_for(path)):
            return plain.open(path, flags, mode, dir_fd=dir_fd)
        with calls.below():
            known = calls.resolve(layer, path, dir_fd, use is not Use.CREATE and not flags & os.O_NOFOLLOW)
            real = calls.choose(layer, path, known, layer.route(known, use)) if known else path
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
        if mode in _READING and not calls.is_asked_for(file):
            return plain_open(file, mode, *args, **keywords) if args or keywords else plain_open(file, mode)
        # With an opener, the file keeps the name that it was given.
        if len(args) < 6 and not keywords.get("opener"):
            keywords["opener"] = lambda path, flags: open_descriptor(path, flags, 0o666)
        opened = plain_open(file, mode, *args, **keywords)
        layer = calls.top()
        if layer and mode not in _READING:
            layer.opened(None, opened.fileno(), opened)
        return opened

    def close(fd: int) -> None:
        for layer in calls.layers:
            layer.folders.pop(fd, None)
        plain.close(fd)
        calls.tell_closed(fd)

    return {"open": open_descriptor, "close": close}, open_file


def _removing(plain: Any) -> Functions:
    """Return the replacements for the functions that remove or rename."""

    def remove(path: Any, *, dir_fd: int | None = None, is_folder: bool = False) -> None:
        layer = calls.top()
        with calls.below(), contextlib.ExitStack() as afterwards:
            known = calls.resolve(layer, path, dir_fd, follow=False) if layer else None
            if not layer or not known:
                (plain.rmdir if is_folder else plain.unlink)(path, dir_fd=dir_fd)
            elif not layer.remove(known, is_folder=is_folder):
                afterwards.callback(layer.changed, known)
                remove(calls.choose(layer, path, known, known), dir_fd=dir_fd, is_folder=is_folder)

    def rename(src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
        layer = calls.top()
        with calls.below():
            old = calls.resolve(layer, src, src_dir_fd, follow=False) if layer else None
            new = calls.resolve(layer, dst, dst_dir_fd, follow=False) if layer else None
            if layer and old and new:
                layer.rename(old, new)
            else:
                plain.rename(src, dst, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)

    rmdir = functools.partial(remove, is_folder=True)
    return {"rename": rename, "replace": rename, "remove": remove, "unlink": remove, "rmdir": rmdir}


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


def _replace_compiled(undo: contextlib.ExitStack) -> None:
    """Replace each compiled saver once its module is imported."""
    for name in COMPILED:
        undo.callback(base.after_import(name, functools.partial(_replace_savers, undo)))
    undo.callback(base.after_import("h5py._hl.files", functools.partial(_watch_hdf5, undo)))


def _watch_hdf5(undo: contextlib.ExitStack, module: Any) -> None:
    """Treat an HDF5 file as a database, unless it is only read."""
    plain = module.make_fid
    watching = calls.on_paths(plain, [(0, "name", Use.DATABASE)])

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
            is_exported = vars(package).get(name) is plain  # as `torch.save`
            for holder in {owner, package} if is_exported else {owner}:
                undo.callback(replace(holder, name, calls.on_paths(plain, how)))
