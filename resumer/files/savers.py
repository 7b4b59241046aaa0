"""Send the compiled functions that save and load files, such as `torch.save`, through the layers."""

from __future__ import annotations

import contextlib
import functools
import sys
from types import ModuleType
from typing import Any

from resumer.files import calls
from resumer.files.scratch import Use
from resumer.patches import after_import, base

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


def install(undo: contextlib.ExitStack) -> None:
    """Replace each once its module is imported."""
    for name in COMPILED:
        undo.callback(after_import.install(name, functools.partial(_replace_savers, undo)))
    undo.callback(after_import.install("h5py._hl.files", functools.partial(_watch_hdf5, undo)))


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
