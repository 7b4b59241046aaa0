"""Which of a program's loops are the training's. If that is not certain, the user has to choose."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from resumer.errors import InputError
from resumer.porting.program import File, Function, last_name

WRAPPERS = ("enumerate", "tqdm")
"""They stay around resumer's iterator."""
_COUNTERS = ("range", "trange", "count")
_OPTIMIZER = re.compile(r"(^|_)opt(_|$|[A-Z0-9])|(?i:optim|engine)")
_OPTIMIZER_CLASS = re.compile(r"optim|Adam|SGD|RMSprop|Adagrad|Lion|Muon|LBFGS")
_OF_EVERY_MODEL = ("train", "eval", "step", "forward", "update", "backward")
_MOST_CALLS = 8


@dataclass(frozen=True)
class Loop:
    file: File
    node: ast.For | ast.While

    def __str__(self) -> str:
        return f"{self.file.name}:{self.node.lineno}"

    @property
    def text(self) -> str:
        return self.file.lines[self.node.lineno - 1].strip()

    @property
    def iterable(self) -> ast.expr | None:
        """What is inside the wrappers. None for a `while` loop."""
        return _unwrapped(self.node.iter) if isinstance(self.node, ast.For) else None

    @property
    def counts(self) -> bool:
        if self.iterable is None:
            return True
        found = [self.iterable]
        if not isinstance(self.iterable, ast.Call):
            found = self.file.values_of(last_name(self.iterable), self.file.scope_of(self.node))
        calls = map(_unwrapped, found)
        return bool(found) and all(
            isinstance(each, ast.Call) and last_name(each) in _COUNTERS for each in calls
        )

    @property
    def is_over_epochs(self) -> bool:
        head = [self.node.target, self.node.iter] if isinstance(self.node, ast.For) else [self.node.test]
        return self.counts and any("epoch" in ast.unparse(each).lower() for each in head)

    @property
    def is_over_a_few(self) -> bool:
        """As `for phase in ["train", "val"]`, or a loop over several optimizers."""
        iterable = self.iterable
        if iterable is None or isinstance(iterable, (ast.List, ast.Tuple)):
            return iterable is not None
        return bool(_OPTIMIZER.search(last_name(iterable))) and not self.counts


Chain = tuple[Loop, ...]
"""The loops around an optimizer's step, outermost first."""


def _unwrapped(node: ast.expr) -> ast.expr:
    while isinstance(node, ast.Call) and last_name(node) in WRAPPERS and node.args:
        node = node.args[0]
    return node


def choose(files: list[File], named: Sequence[str]) -> dict[Loop, str]:
    """By loop: epochs, items, steps or batches. `named` has the user's choice, as FILE:LINE."""
    chains = list(
        dict.fromkeys(
            chain for file in files for step in _steps(file) for chain in _chains(files, file, step)
        )
    )
    chains = [chain for chain in chains if chain]
    if named:
        return _roles(_named(files, chains, named))
    picks = [_pick(chain) for chain in chains]
    if not picks:
        raise InputError(
            f"port found no loop around an optimizer's step in {files[0].name} or the files that it imports.\n"
            f"Name the loop as in `port: [{files[0].name}:LINE]`, with the loop over the epochs first if there is one."
        )
    if not all(picks) or len({pick[0] for pick in picks}) > 1 or len({len(pick) > 1 for pick in picks}) > 1:
        candidates = dict.fromkeys(loop for chain in chains for loop in chain)
        example = ", ".join(map(str, next(filter(None, picks), chains[0][-2:])))
        raise InputError(
            "port cannot tell which of these loops are the training's:\n"
            + "".join(f"  {loop}  {loop.text}\n" for loop in candidates)
            + f"Name them in the job file, as in `port: [{example}]`: the loop over the batches, and those around it."
        )
    return _roles(picks)


def _pick(chain: Chain) -> Chain:
    """The loops down to the one whose iterations are the steps. Empty if that is not certain."""
    innermost = _innermost([each for each in chain if not each.is_over_a_few])
    return chain[: chain.index(innermost) + 1] if innermost else ()


def _innermost(loops: list[Loop]) -> Loop | None:
    """A loop further inside is part of a step, as one over micro-batches is."""
    if len(loops) < 2:
        return next(iter(loops), None)
    outer, inner, *rest = loops
    if inner.is_over_epochs and not (outer.counts and rest and all(each.counts for each in rest)):
        return _innermost(loops[1:])  # The outer one is over folds or seeds.
    if not outer.counts:
        return outer if inner.counts else None
    if not inner.counts or (outer.is_over_epochs and not inner.is_over_epochs):
        return inner
    return next((each for each in rest if not each.counts), outer)


def _named(files: list[File], chains: list[Chain], named: Sequence[str]) -> list[Chain]:
    nodes = ((file, node) for file in files for node in file.parents)
    known = {
        str(Loop(file, node)): Loop(file, node)
        for file, node in nodes
        if isinstance(node, (ast.For, ast.While))
    }
    for name in named:
        if name not in known:
            likely = ", ".join(dict.fromkeys(str(loop) for chain in chains for loop in chain)) or "none"
            raise InputError(
                f"port names {name}, where no loop begins. The loops around an optimizer's step: {likely}."
            )
    chosen = [known[name] for name in named]
    around = ((*chain, loop) for loop in chosen for chain in _chains(files, loop.file, loop.node))
    picks = [tuple(loop for loop in chain if loop in chosen) for chain in around]
    return [pick for pick in picks if not any(other[:-1] == pick for other in picks)]


def _roles(picks: Sequence[Chain]) -> dict[Loop, str]:
    roles = {pick[-1]: "steps" if pick[-1].counts else "batches" for pick in picks}
    return roles | {loop: "epochs" if loop.counts else "items" for pick in picks for loop in pick[:-1]}


def _steps(file: File) -> Iterator[ast.Call]:
    """The calls that step an optimizer, also through a gradient scaler."""
    for call in file.find(ast.Call):
        gets_one = any(_is_optimizer(file, each) for each in call.args)
        if isinstance(call.func, ast.Attribute) and call.func.attr in ("step", "optimizer_step"):
            if gets_one or _is_optimizer(file, call.func.value):
                yield call
        elif gets_one and last_name(call).endswith("scaler"):
            yield call


def _is_optimizer(file: File, node: ast.expr) -> bool:
    name = last_name(node)
    if not name or isinstance(node, ast.Call) or "sched" in name.lower():
        return False
    makers = (ast.unparse(each.func) for each in file.values_of(name) if isinstance(each, ast.Call))
    return bool(_OPTIMIZER.search(name)) or any(
        _OPTIMIZER_CLASS.search(each) and "LR" not in each for each in makers
    )


def _chains(files: list[File], file: File, node: ast.AST, calls: tuple[ast.AST, ...] = ()) -> Iterator[Chain]:
    """For each way from the top of a file to this node. `calls` are the functions that it has come through."""
    own: list[Loop] = []
    inner = node
    for outer in file.around(node):
        if isinstance(outer, Function):
            if outer in calls or len(calls) == _MOST_CALLS:
                return
            for other, use in _uses(files, file, outer):
                yield from (chain + tuple(own) for chain in _chains(files, other, use, (*calls, outer)))
            return
        if isinstance(outer, (ast.For, ast.While)) and inner in outer.body:
            own.insert(0, Loop(file, outer))
        inner = outer
    is_main_guard = any(_is_main_guard(each) for each in file.around(node))
    if file is files[0] or not is_main_guard:
        yield tuple(own)


def _is_main_guard(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)


def _uses(files: list[File], home: File, function: Function) -> Iterator[tuple[File, ast.AST]]:
    """Where it is called or passed on, going by names alone."""
    owner = home.parents[function]
    is_method = isinstance(owner, ast.ClassDef)
    names = {function.name}
    if isinstance(owner, ast.ClassDef) and function.name in ("__init__", "__call__"):
        names = {owner.name}
    if function.decorator_list and home is files[0] and owner is home.tree:  # A command line may call it.
        yield home, function
    for file in [home] if isinstance(owner, Function) else files:
        imported = (each for node in file.find(ast.ImportFrom) for each in node.names)
        own_names = {each.asname or function.name for each in imported if each.name in (*names, "*")}
        own_names |= names if file is home else set()
        for variable in file.find(ast.Name):
            is_read = variable.id in own_names and isinstance(variable.ctx, ast.Load)
            if is_read and (not is_method or variable.id != function.name):
                yield file, variable
        for attribute in file.find(ast.Attribute):
            if attribute.attr in names and _may_own(file, attribute, home, owner):
                yield file, attribute


def _may_own(file: File, node: ast.Attribute, home: File, owner: ast.AST) -> bool:
    """Whether the object before the dot may be the function's module, or of its class."""
    name = last_name(node.value)
    if not isinstance(owner, ast.ClassDef):
        aliases = file.find(ast.alias)
        modules = {each.name.rpartition(".")[2] for each in aliases if each.asname == name} | {name}
        return not modules.isdisjoint((home.path.stem, home.path.parent.name))
    if (
        node.attr not in _OF_EVERY_MODEL
        or name == owner.name
        or re.search("trainer|agent|learner", name, re.I)
    ):
        return True
    return (name == "self" and file is home) or owner.name in map(last_name, file.values_of(name))
