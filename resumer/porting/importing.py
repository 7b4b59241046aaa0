"""Compile some files from another text than they have, however the program comes to run them."""

from __future__ import annotations

import gc
import importlib.machinery
import os
import runpy
import sys
import types
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

from resumer.patches import base


def install(names: Collection[str], text_of: Callable[[str], str | None]) -> None:
    """Ask `text_of` about each file that has one of these base names. It returns None to leave a file as it is."""
    get_plain_code = importlib.machinery.SourceFileLoader.get_code

    def code_of(path: str) -> types.CodeType | None:
        text = text_of(path) if os.path.basename(path) in names else None
        if text is None:
            return None
        with warnings.catch_warnings():  # Python shows a library's only once, as it is installed.
            warnings.simplefilter("ignore")
            return compile(text, path, "exec", dont_inherit=True)

    def get_code(loader: Any, name: str) -> types.CodeType | None:
        return code_of(loader.path) or get_plain_code(loader, name)

    def compile_script(source: bytes, path: str, mode: str) -> Any:
        return code_of(path) or compile(source, path, mode, dont_inherit=True)

    base.replace(importlib.machinery.SourceFileLoader, "get_code", get_code)
    vars(runpy)["compile"] = compile_script  # `run_path` uses no loader.
    for module in list(sys.modules.values()):
        path = vars(module).get("__file__") if type(module) is types.ModuleType else None
        code = code_of(path) if isinstance(path, str) else None
        if code:
            _renew_functions(module, code)


def _renew_functions(module: types.ModuleType, code: types.CodeType) -> None:
    """Give new code to the functions of a module that the fork server has imported already."""
    by_place = {(inner.co_name, inner.co_firstlineno): inner for inner in _codes_in(code)}
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()  # Frozen objects cannot be searched.
    for function in gc.get_referrers(vars(module)):
        if type(function) is types.FunctionType and function.__code__.co_filename == code.co_filename:
            old = function.__code__
            if not old.co_name.startswith("<"):  # Several lambdas may share a line, and none has a loop.
                function.__code__ = by_place.get((old.co_name, old.co_firstlineno), old)
    if was_frozen:
        gc.freeze()


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from _codes_in(constant)
