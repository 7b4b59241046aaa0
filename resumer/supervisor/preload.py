"""Choose the imports that the fork server runs ahead of a script, and tell whether ranks can be forked after them."""

from __future__ import annotations

import ast
import contextlib
import json
import os
import random
import re
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from resumer.cpython import frames
from resumer.patches import base
from resumer.rundir.records import Launch
from resumer.supervisor import slurm_variables

ENV_PLAN = "RESUMER_PRELOAD"

_OF_A_RANK = (
    *("RANK", "LOCAL_", "WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_", "MLFLOW_RUN_ID"),
    *slurm_variables.OF_A_RANK,
)
"""The variables that begin so do not yet have a rank's values in the fork server."""
_WRITE_NOTHING = {*sys.stdlib_module_names, "numpy", "resumer", "torch"}
_SURVIVE_A_FORK = ("jemalloc_bg_thd",)

_rank_marks: dict[Any, str] = {}
"""Lightning's and torchmetrics' `rank_zero_only`, each with the variable that it takes its rank from."""
_unseeded: list[random.Random] = []
"""The packages' generators that would begin otherwise in each process, as that of datasets' file names."""


@dataclass(frozen=True)
class Plan:
    imports: list[tuple[str, str]] = field(default_factory=list)
    """Each package, with the statement."""
    own: list[str] = field(default_factory=list)
    """The modules beside the script. They go ahead of installed ones."""
    project: str = ""
    """Code in this folder has to come from the run's snapshot."""

    def as_env(self) -> dict[str, str]:
        return {ENV_PLAN: json.dumps(vars(self))}


def make_plan(launch: Launch, *, is_trial: bool) -> Plan:
    """List the script's leading imports of installed packages. Any other code might set a variable that they read.

    In a trial of `verify` a package must not write to the user's files, so there the list ends sooner.
    """
    kind, name, *_ = launch.target
    folder = Path(launch.import_from)
    if kind == "installed":
        return Plan()
    path = Path(name) if kind == "script" else folder / f"{name}.py"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            statements = ast.parse(path.read_bytes()).body
        own = [file.stem for file in folder.glob("*.py")]
        own += [file.parent.name for file in folder.glob("*/__init__.py")]
    except (OSError, SyntaxError, ValueError):
        return Plan()
    imports = []
    for package, text in (pair for statement in statements for pair in _imports(statement)):
        if not package or package in own or (is_trial and package not in _WRITE_NOTHING):
            break
        imports.append((package, text))
    return Plan(imports, own, launch.code_root or launch.workdir)


def extras(launch: Launch) -> list[str]:
    """List what every rank would import in any case. An optimizer needs torch's compiler, which is as slow as torch.

    But those read variables too, so not if a file beside the script names one of torch's.
    """
    try:
        texts = [path.read_bytes() for path in Path(launch.import_from).glob("*.py")]
    except OSError:
        return []
    names_one = any(re.search(rb"\b(TORCH(DYNAMO|INDUCTOR|_COMPILE)|TRITON)_?[A-Z]", text) for text in texts)
    return [] if names_one else ["torch._dynamo", "resumer.training.start"]


def _imports(statement: ast.stmt) -> list[tuple[str, str]]:
    """Return each package, with the statement that imports it. An empty name stands for any other code."""
    if isinstance(statement, ast.Import):
        return [(alias.name.partition(".")[0], f"import {alias.name}") for alias in statement.names]
    if isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
        return [(statement.module.partition(".")[0], ast.unparse(statement))]
    is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return [] if is_docstring else [("", "")]


def run(plan: Plan) -> int:
    """Run the imports, and return how many are harmless. If that is not all, this process is of no use."""
    for count, (_, statement) in enumerate(plan.imports):
        before = set(sys.modules)
        try:
            with _readers_of_rank_variables() as readers, _noting_generators():
                exec(statement, {"__name__": "__main__"})
        except BaseException:  # The rank will meet it too, and report it.
            return count
        new = sys.modules.keys() - before
        is_own = any(_is_of_project(name, plan) for name in new)
        if is_own or has_opened_a_gpu() or not all(map(_can_be_told, readers)) or (new and _has_threads()):
            return count
    return len(plan.imports)


def tell_rank() -> None:
    """Give the imported packages what differs in each rank. Call it there, once the rank has its variables."""
    for mark, variable in _rank_marks.items():
        mark.rank = int(os.environ[variable])
    for generator in _unseeded:
        generator.seed()


def has_opened_a_gpu() -> bool:
    """Return whether an import has started the driver. No child could use it then."""
    paths = (os.path.realpath(f"/proc/self/fd/{descriptor}") for descriptor in os.listdir("/proc/self/fd"))
    return any(path.startswith(("/dev/nvidia", "/dev/kfd")) for path in paths)


@contextlib.contextmanager
def _readers_of_rank_variables() -> Iterator[list[tuple[dict[str, Any], str]]]:
    """Give a list that collects the globals of each module that reads such a variable, with the variable."""
    readers = []
    environment: Any = type(os.environ)
    plain = environment.__getitem__

    def get(self: Any, name: Any) -> Any:
        if isinstance(name, str) and name.startswith(_OF_A_RANK):
            asking = (frame.f_globals for frame in frames.stack())
            callers = (
                namespace
                for namespace in asking
                if namespace.get("__name__") not in ("os", "collections.abc")
            )
            readers.append((next(callers), name))
        return plain(self, name)

    # Left in, they would be read by each package that goes through all variables, as tqdm does.
    hidden = {
        name: os.environ.pop(name) for name in list(os.environ) if name.startswith(slurm_variables.OF_A_RANK)
    }
    environment.__getitem__ = get
    try:
        yield readers
    finally:
        environment.__getitem__ = plain
        os.environ.update(hidden)


@contextlib.contextmanager
def _noting_generators() -> Iterator[None]:
    plain = random.Random.__init__

    def construct(generator: random.Random, x: Any = None) -> None:
        plain(generator, x)
        if x is None:
            _unseeded.append(generator)

    undo = base.replace(random.Random, "__init__", construct)
    try:
        yield
    finally:
        undo()


def _can_be_told(reader: tuple[dict[str, Any], str]) -> bool:
    namespace, variable = reader
    mark = namespace.get("rank_zero_only")
    if hasattr(mark, "rank") and variable in ("RANK", "LOCAL_RANK", "SLURM_PROCID"):
        _rank_marks.setdefault(mark, "LOCAL_RANK" if variable == "LOCAL_RANK" else "RANK")
        return True
    return str(namespace.get("__name__")).startswith("torch.")  # It only looks whether there is a launcher.


def _is_of_project(name: str, plan: Plan) -> bool:
    file: Any = getattr(sys.modules[name], "__dict__", {}).get("__file__")
    in_project = isinstance(file, str) and file.startswith(plan.project + os.sep)
    return name in plan.own or (in_project and not frames.is_library_file(file))


def _has_threads() -> bool:
    """Return whether a fork would lose threads. A library that is ready for one, as OpenBLAS is, ends them first."""
    if len(os.listdir("/proc/self/task")) == 1:
        return False
    child = os.fork()
    if not child:
        os._exit(0)
    os.waitpid(child, 0)
    names = []
    for task in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{task}/comm") as file:
            names.append(file.read().strip())
    return sum(name not in _SURVIVE_A_FORK for name in names) > 1
