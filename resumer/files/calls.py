"""Hand the call of a file function from layer to layer.

Each replacement hands its call to the topmost layer that is not at work on this thread, and then calls itself again.
Below the last layer is the plain function. A read that no layer has asked for goes there at once.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import pathlib
import posix
import sys
import sysconfig
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from stat import S_ISLNK
from typing import Any

from resumer.cpython.frames import is_library_file
from resumer.files.layer import Layer
from resumer.files.scratch import Use, known_as
from resumer.rundir import files

names: set[str] = set()
"""The layers see the reads of files with these names."""
endings: tuple[str, ...] = ()
"""They also see the reads of paths that end so. With an empty ending they see all."""
links = False
"""They also see the reads of links, which may lead to any file."""

Paths = Sequence[tuple[int, str, Use]]
"""The position and name of each of a function's arguments that is a path, and what is done with it."""
_ABOVE_PYTHON = frozenset(
    str(folder)
    for name in ("stdlib", "purelib")
    for folder in (pathlib.Path(sysconfig.get_path(name)) / "_").parents
)
"""No run has made these folders, and `inspect` looks at them once for each module."""
layers: list[Layer] = []
"""From the bottom to the top."""


class _Thread(threading.local):
    busy = 0
    """How many layers are at work."""


_thread = _Thread()


@contextlib.contextmanager
def below() -> Iterator[None]:
    """Have this thread's calls pass over the topmost layer."""
    _thread.busy += 1
    try:
        yield
    finally:
        _thread.busy -= 1


def top() -> Layer | None:
    """Return the layer that gets this thread's next call, if any is left."""
    return layers[-1 - _thread.busy] if _thread.busy < len(layers) else None


def idle_layers() -> list[Layer]:
    """Return the layers that this thread's next call has to go through."""
    return layers[: len(layers) - _thread.busy]


def is_asked_for(path: Any) -> bool:
    try:
        path = os.fspath(path)
        if path in _ABOVE_PYTHON:
            return False
        if path.rpartition("/")[2] in names or (path.endswith(endings) and not is_library_file(path)):
            return True
        return links and S_ISLNK(posix.lstat(path).st_mode)
    except (TypeError, ValueError, OSError):
        return isinstance(path, bytes)


def resolve(layer: Layer, given: Any, folder: int | None = None, follow: bool = True) -> str | None:
    """Return None for anything but a path, such as a descriptor or an open file."""
    path = os.fsdecode(given) if isinstance(given, (str, bytes, os.PathLike)) else ""
    if path and not path.startswith("/"):
        if folder is None:
            path = f"{known_as(os.getcwd())}/{path}"
        else:
            path = f"{layer.folders.get(folder) or os.readlink(f'/proc/self/fd/{folder}')}/{path}"
    return layer.resolve(path, follow) if path else None


def choose(layer: Layer, given: Any, path: str, real: str) -> Any:
    """Keep the script's own path where that leads to the same file, so that errors show it."""
    if real == path and not layer.scratch and not layer.aliases:
        return given
    return os.fsencode(real) if isinstance(given, bytes) else real


def on_paths(plain: Callable[..., Any], how: Paths, follows: bool = True) -> Callable[..., Any]:
    """Return a function that calls the plain one with the paths that the layers choose."""
    only_reads = how[0][2] in (Use.READ, Use.LOOK)

    def call(*given: Any, **keywords: Any) -> Any:
        try:
            if only_reads and given and not is_asked_for(given[0]):
                return plain(*given, **keywords)
            return call_through_layer(*given, **keywords)
        except FileExistsError as error:
            # The layers' own look may have cached that it is absent, which would fail `makedirs`.
            with below():
                files.exists_now(error.filename2 or error.filename or "/")
            raise
        except FileNotFoundError:
            layer = top()
            with below():
                is_found = layer and given and how[0][2] is Use.LOOK and layer.missed(given[0])
            if not is_found:
                raise
        return call_through_layer(*given, **keywords)

    def call_through_layer(*given: Any, **keywords: Any) -> Any:
        layer = top()
        if layer is None:
            return plain(*given, **keywords)
        args = dict(enumerate(given))
        with below(), contextlib.ExitStack() as afterwards:
            for position, name, use in how:
                holder: Any = args if position in args else keywords
                key = position if position in args else name
                follow = keywords.get("follow_symlinks", follows and use not in (Use.CREATE, Use.FOLDER))
                folder = keywords.get(f"{name}_dir_fd", keywords.get("dir_fd"))
                path = resolve(layer, holder.get(key), folder, follow)
                if path and use is Use.DATABASE:  # Its name need not be a path.
                    layer.changing(path, use)
                elif path:
                    holder[key] = choose(layer, holder[key], path, layer.route(path, use))
                if path and not only_reads:
                    afterwards.callback(layer.changed, path)
            return call(*args.values(), **keywords)

    return functools.update_wrapper(call, plain, updated=())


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
                tell_closed(descriptor)

    raw.close = close


def tell_closed(descriptor: int) -> None:
    layer = top()
    if layer:
        with below():
            layer.closed(descriptor)
