"""What the fork server may import ahead of a script, so that the script does not notice."""

from __future__ import annotations

import ast
import re
import sys
import warnings
from pathlib import Path

from resumer.rundir.records import Launch
from resumer.supervisor.preload import Plan

_WRITE_NOTHING = {*sys.stdlib_module_names, "numpy", "resumer", "torch"}


def plan(launch: Launch, *, is_trial: bool) -> Plan:
    """The script's leading imports of installed packages. Any other code might set a variable that they read.

    In a trial of `verify` a package must not write outside the sandbox, so there the list ends sooner.
    """
    kind, name, *_ = launch.target
    folder = Path(launch.import_from)
    path = Path(name) if kind == "script" else folder / f"{name}.py"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            statements = ast.parse(path.read_bytes()).body
        own = [each.stem for each in folder.glob("*.py")]
        own += [each.parent.name for each in folder.glob("*/__init__.py")]
    except (OSError, SyntaxError, ValueError):
        return Plan()
    imports = []
    for package, text in (each for statement in statements for each in _imports(statement)):
        if not package or package in own or (is_trial and package not in _WRITE_NOTHING):
            break
        imports.append((package, text))
    return Plan(imports, own, launch.code_root or launch.workdir)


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


def _imports(statement: ast.stmt) -> list[tuple[str, str]]:
    """Each package, with the statement that imports it. An empty name stands for any other code."""
    if isinstance(statement, ast.Import):
        return [(each.name.partition(".")[0], f"import {each.name}") for each in statement.names]
    if isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
        return [(statement.module.partition(".")[0], ast.unparse(statement))]
    is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return [] if is_docstring else [("", "")]
