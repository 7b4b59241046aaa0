"""Tell which code is the user's script, find its frames on the stack, and read and assign their variables."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import inspect
import json
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Set
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any

from resumer.cpython import liveness

_OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
)
_PYTHONS = ("<frozen", os.path.join(sysconfig.get_path("stdlib"), ""))

script_packages: set[str] = set()
"""The installed packages that count as part of the script, since they build or run its training."""
edited_libraries: dict[str, str] = {}
"""The path of each installed file whose loops `port` has edited, by its name."""


def is_ours(file: str) -> bool:
    """Return whether a file is part of resumer."""
    return file.startswith(_OURS)


@functools.cache
def is_library_file(file: str) -> bool:
    installed = "/site-packages/" in file or "/dist-packages/" in file
    return installed or file.startswith((_OURS, "<frozen", *_LIBRARIES))


@functools.cache
def package_of(file: str) -> str | None:
    """Return the installed package or module that a file belongs to."""
    inside = re.match(r".*/(?:site|dist)-packages/([^/.]+)", file)
    return inside[1] if inside else None


def is_pythons_file(file: str) -> bool:
    return file.startswith(_PYTHONS) and "-packages/" not in file


@functools.cache
def is_installed(module: str) -> bool:
    """Return whether a module is a library's. A project may have a `datasets.py` of its own."""
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    if not isinstance(file, str) or is_library_file(file):
        return True
    package = module.partition(".")[0]
    folders = (folder for folder in Path(file).parents if folder.name == package)
    if any(any(folder.parent.glob("*.dist-info")) for folder in folders):
        return True  # pip has installed it with --target.
    for distribution in importlib.metadata.distributions(name=package):
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if "url" in origin and Path(file).absolute().as_uri().startswith(origin["url"] + "/"):
            return True  # It is installed as editable.
    return False


def is_script_module(name: object, file: object) -> bool:
    """Return whether a module is the script's: it is not installed, has the loops, or is run as `python -m`."""
    if isinstance(file, str) and (is_ours(file) or "/submitit/" in file):
        return False
    if name == "__main__" or (isinstance(file, str) and not is_library_file(file)):
        return True
    if isinstance(file, str) and script_packages and package_of(file) in script_packages:
        return True
    main_package = getattr(sys.modules.get("__main__"), "__package__", None) or ""
    return isinstance(name, str) and name.partition(".")[0] == main_package.partition(".")[0] != "resumer"


def is_script_function(function: object) -> bool:
    if type(function) is not FunctionType:
        return False
    return is_script_module(function.__globals__.get("__name__"), function.__code__.co_filename)


def stack() -> Iterator[FrameType]:
    """Yield the frames outside resumer, innermost first, as far as the main module."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if not is_ours(frame.f_code.co_filename):
            yield frame
            if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
                return
        frame = frame.f_back


def is_script(frame: FrameType) -> bool:
    return is_script_module(frame.f_globals.get("__name__"), frame.f_code.co_filename)


def script_frames() -> list[FrameType]:
    """Return the script's frames, innermost first."""
    return [frame for frame in stack() if is_script(frame)]


def where(file: str, line: int | None) -> str:
    """Return a place in the code as messages show it, such as `train.py:12`."""
    return f"{os.path.basename(file)}:{line}"


def variables(frame: FrameType) -> dict[str, Any]:
    """Return a copy of a frame's own variables. For a module's frame those are its globals."""
    f_locals = frame.f_locals
    copy = dict(f_locals)
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        for name in own_names(frame.f_code):  # That dict is a snapshot, and would keep old tensors alive.
            f_locals.pop(name, None)
    return copy


def live_variables(frame: FrameType, *, at_end: bool, also: Set[str] = frozenset()) -> dict[str, Any]:
    """Return those of a frame's variables that it may still read, and `also` these.

    With `at_end`, its `for` statement may be over.
    """
    code = frame.f_code
    flow = liveness.flow_of(code)
    overwritten = set() if at_end else flow.targets(frame.f_lasti)
    if liveness.reads_by_name(code):
        return {name: value for name, value in variables(frame).items() if name not in overwritten}
    live = flow.live(frame.f_lasti, at_end=at_end) | (liveness.shared_variables(code) - overwritten) | also
    return {name: value for name, value in variables(frame).items() if name in live}


def own_names(code: CodeType) -> set[str]:
    """Return the names of a function's variables. All other names in its code are global."""
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return set()
    return {*code.co_varnames, *code.co_cellvars, *code.co_freevars}


def assigned_names(code: CodeType) -> set[str]:
    """Return the variables that the code has, and the global ones that it assigns."""
    return (
        own_names(code) | liveness.names_used(code, "STORE_NAME") | liveness.names_used(code, "STORE_GLOBAL")
    )


def assign(frame: FrameType, values: Mapping[str, Any]) -> None:
    """Rebind variables of a frame that is running."""
    own = own_names(frame.f_code)
    frame.f_globals.update({name: value for name, value in values.items() if name not in own})
    local = {name: value for name, value in values.items() if name in own}
    if local:
        frame.f_locals.update(local)
        if sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
            variables(frame)  # That empties the snapshot again.
