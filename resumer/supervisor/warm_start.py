"""Whether a script can start in a process that has imported torch already, and not notice."""

from __future__ import annotations

import ast
import os
import re
import sys
import warnings
from pathlib import Path

from resumer.rundir.records import Launch

_LEAVE_NO_TRACE = {*sys.stdlib_module_names, "numpy", "resumer"}
_IMPORTED_BY_TORCH = {
    *sys.stdlib_module_names,
    "numpy",
    "torch",
    "torchgen",
    "typing_extensions",
    "tqdm",
    "dill",
}


def is_safe(launch: Launch) -> bool:
    """Only if nothing but such imports comes before that of torch. Other code might set a variable that torch reads."""
    kind, name, *_ = launch.target
    path = Path(name) if kind == "script" else Path(launch.import_from, f"{name}.py")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            statements = ast.parse(path.read_bytes()).body
        own = {
            entry.removesuffix(".py")
            for entry in os.listdir(launch.import_from)
            if entry.endswith(".py") or entry in ("torch", "numpy")
        }
    except (OSError, SyntaxError, ValueError):
        return False
    for package in (each for statement in statements for each in _packages(statement)):
        if package not in _LEAVE_NO_TRACE:
            return package == "torch" and own.isdisjoint(_IMPORTED_BY_TORCH)
    return False


def extras(launch: Launch) -> list[str]:
    """What every rank would import in any case: an optimizer needs torch's compiler, which takes as long as torch.

    But those read variables too, so not if a file beside the script names one of torch's.
    """
    try:
        texts = [path.read_bytes() for path in Path(launch.import_from).glob("*.py")]
    except OSError:
        return []
    names_one = any(re.search(rb"\b(TORCH(DYNAMO|INDUCTOR|_COMPILE)|TRITON)_?[A-Z]", text) for text in texts)
    return [] if names_one else ["torch._dynamo", "resumer.training.start"]


def _packages(statement: ast.stmt) -> list[str]:
    """What it imports. An empty name stands for any other code."""
    if isinstance(statement, ast.Import):
        return [each.name.partition(".")[0] for each in statement.names]
    if isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
        return [statement.module.partition(".")[0]]
    return [] if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant) else [""]
