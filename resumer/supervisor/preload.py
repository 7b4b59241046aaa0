"""Run a script's leading imports in the fork server, and find out whether ranks can be forked after them."""

from __future__ import annotations

import contextlib
import json
import os
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from resumer.cpython import frames
from resumer.patches import base
from resumer.supervisor import slurm_variables

ENV_PLAN = "RESUMER_PRELOAD"

_OF_A_RANK = (
    *("RANK", "LOCAL_", "WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_", "MLFLOW_RUN_ID"),
    *slurm_variables.OF_A_RANK,
)
"""The variables that begin so do not yet have a rank's values in the fork server."""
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


def run(plan: Plan) -> int:
    """Returns how many of the imports are harmless. If that is not all, this process is of no use."""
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
    """In a rank, once it has its variables."""
    for mark, variable in _rank_marks.items():
        mark.rank = int(os.environ[variable])
    for generator in _unseeded:
        generator.seed()


def has_opened_a_gpu() -> bool:
    """If an import has started the driver, no child could use it."""
    paths = (os.path.realpath(f"/proc/self/fd/{each}") for each in os.listdir("/proc/self/fd"))
    return any(path.startswith(("/dev/nvidia", "/dev/kfd")) for path in paths)


@contextlib.contextmanager
def _readers_of_rank_variables() -> Iterator[list[tuple[dict[str, Any], str]]]:
    """The globals of each module that asks for one, and the variable."""
    readers = []
    environment: Any = type(os.environ)
    plain = environment.__getitem__

    def get(self: Any, name: Any) -> Any:
        if isinstance(name, str) and name.startswith(_OF_A_RANK):
            asking = (each.f_globals for each in frames.stack())
            callers = (each for each in asking if each.get("__name__") not in ("os", "collections.abc"))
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
    """A library that is ready for a fork, as OpenBLAS is, ends its threads ahead of one."""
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
