"""Record the script's variables that the job file lists under `log`, each time that one gets a new value."""

from __future__ import annotations

import difflib
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FrameType
from typing import Any

import torch

from resumer.cpython import frames
from resumer.errors import Refused
from resumer.training.base.observer import Observer
from resumer.training.base.position import LoopPosition
from resumer.training.records import metrics


class LoggedVariables(Observer):
    """Reads the variables of the script's running functions, after each optimizer's step and between iterations.

    A dotted name goes on through attributes and keys. Tensors are told apart without waiting for their device.
    """

    def __init__(self, names: Sequence[str], log: Callable[..., None]) -> None:
        self._names = names
        self._log = log
        self._last: dict[str, object] | None = None
        """What stands for each variable's last value. None until this attempt has read them."""
        self._unchecked = set(names)

    def optimizer_stepped(self, position: LoopPosition) -> None:
        self._read()
        self._check_names()

    def iteration_ended(self, position: LoopPosition) -> None:
        self._read()

    def at_boundary(self) -> None:
        self._read()

    def loop_ended(self) -> None:
        self._read()
        self._check_names()

    def _read(self) -> None:
        """Log each listed variable that has a new value."""
        scopes = _scopes(frames.script_frames())
        is_first = self._last is None  # Those values are the set-up's, or are recorded already.
        last = self._last = self._last or {}
        changed = {}
        for name in self._names:
            value = _look_up(name, scopes)
            if metrics.is_number(value) and not _is_same(last.get(name), value):
                is_tensor = isinstance(value, torch.Tensor)
                last[name] = (weakref.ref(value), _version(value)) if is_tensor else repr(value)
                changed[name] = value
        if changed and not is_first:
            self._log(**changed)

    def _check_names(self) -> None:
        """Refuse a name that no running function has, or will have later."""
        if not self._unchecked:
            return
        running = frames.script_frames()
        scopes = _scopes(running)
        known = {name for scope in scopes for name in scope}
        for frame in running:
            known |= frames.assigned_names(frame.f_code)
        for name in sorted(self._unchecked):
            first, *rest = name.split(".")
            if first not in known:
                _refuse(name, "no function that runs around the step has such a variable", known)
            value = _look_up(name, scopes)
            owner = _look_up(first, scopes)
            if value is None and len(rest) == 1 and _lacks_attribute(owner, rest[0], running):
                _refuse(name, f"{first} has no such attribute", (f"{first}.{own}" for own in dir(owner)))
            if value is not None and not metrics.is_number(value):
                _refuse(name, f"that is a {type(value).__name__}, and not a single number", known - {name})
        self._unchecked = set()


def _scopes(running: Sequence[FrameType]) -> list[Mapping[str, Any]]:
    """Return the variables of these frames, innermost first, and then those of their modules."""
    return [*map(frames.variables, running), *(frame.f_globals for frame in running)]


def _look_up(name: str, scopes: Sequence[Mapping[str, Any]]) -> Any:
    """Return the value of a dotted name, or None if it has none now."""
    first, *rest = name.split(".")
    for value in (scope[first] for scope in scopes if first in scope):
        for part in rest:
            value = value.get(part) if isinstance(value, Mapping) else getattr(value, part, None)
        if value is not None:
            return value
    return None


def _lacks_attribute(owner: object, name: str, running: Sequence[FrameType]) -> bool:
    """Return whether the object has no such attribute, and neither its class nor a running function sets one."""
    if owner is None or isinstance(owner, Mapping) or hasattr(owner, name):
        return False
    members = (member for cls in type(owner).__mro__ for member in vars(cls).values())
    codes = [member.__code__ for member in members if hasattr(member, "__code__")]
    return not any(name in code.co_names for code in (*codes, *(frame.f_code for frame in running)))


def _is_same(last: Any, value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return isinstance(last, tuple) and last[0]() is value and last[1] == _version(value)
    return bool(last == repr(value))


def _version(tensor: Any) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _refuse(name: str, why: str, known: Iterable[str]) -> None:
    near = difflib.get_close_matches(name, [other for other in known if not other.startswith("_")], 5, 0.5)
    hint = f"These are near: {', '.join(near)}." if near else "None has a name like it."
    raise Refused(f"`log` names {name}, but {why}. {hint}")
