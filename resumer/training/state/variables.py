"""Plain variables and attributes of the script as tracked state. A restore rebinds them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

from resumer.checkpoint.format.encode import State
from resumer.errors import InputError
from resumer.exactness import frames, liveness
from resumer.exactness.scope import UNBOUND, Scope
from resumer.training.state.adapters import adapt
from resumer.training.state.base import Guide, has_state
from resumer.training.state.containers import Container

NAME = "_variables"


class _Caller:
    """One function or module that has called `run.track_variables`."""

    def __init__(self, frame: FrameType) -> None:
        self.frame = frame
        self.names: set[str] = set()
        self.carried = False
        """Whether all that its loops carry is tracked."""
        self.last_carried: set[str] = set()

    def values(self) -> dict[str, Any]:
        scope = Scope(self.frame)
        # At the end of a loop that was left by `break`, or once the function has returned, the last answer holds.
        if self.carried and (carried := scope.carried(or_read_later=True)):
            self.last_carried = set(carried) | (
                self.last_carried if not scope.flow.targets(scope.position) else set()
            )
        found = {name: self.value(name, scope) for name in sorted(self.names | self.last_carried)}
        return {k: v for k, v in found.items() if v is not UNBOUND and (k in self.names or _can_store(v))}

    def value(self, name: str, scope: Scope) -> Any:
        variable, *attributes = name.split(".")
        value = scope.value(variable)
        for attribute in attributes:
            value = getattr(value, attribute, UNBOUND)
        return value

    def assign(self, values: dict[str, Any]) -> None:
        frames.assign(self.frame, {name: value for name, value in values.items() if "." not in name})
        scope = Scope(self.frame)
        for name, value in values.items():
            owner, _, attribute = name.rpartition(".")
            if owner and (target := self.value(owner, scope)) is not UNBOUND:
                setattr(target, attribute, value)


def _can_store(value: Any) -> bool:
    """What is left out for this reason is named by the audit."""
    try:
        State().add("", Container("", [value], adapt).get())
    except (InputError, RecursionError):
        return False
    return not has_state(value)


class Variables(Container):
    """Its state has a dict of values for each caller."""

    def __init__(self) -> None:
        self.name, self._adapt = NAME, adapt
        self._callers: dict[str, _Caller] = {}

    @property
    def target(self) -> dict[str, dict[str, Any]]:
        return {key: caller.values() for key, caller in self._callers.items()}

    def add(self, frame: FrameType, names: Sequence[str]) -> None:
        code = frame.f_code
        known = (
            frames.own_names(code)
            | frame.f_globals.keys()
            | liveness.names_used(code, "STORE_NAME", "STORE_GLOBAL")
        )
        for name in names:
            if not isinstance(name, str) or name.partition(".")[0] not in known:
                raise InputError(
                    f"run.track_variables got {name!r}, which is not the name of a variable of {code.co_name}.\n"
                    'Give the names as text, as in run.track_variables("best_loss", "self.tokens").'
                )
        key = str(frame.f_globals.get("__name__")) if code.co_name == "<module>" else code.co_name
        if key not in self._callers or self._callers[key].frame is not frame:
            self._callers[key] = _Caller(frame)
        self._callers[key].names.update(names)
        self._callers[key].carried |= not names

    def tracked(self) -> Iterator[tuple[CodeType | None, str]]:
        """Each name, with its function's code, or None for a global."""
        for caller in self._callers.values():
            own = frames.own_names(code := caller.frame.f_code)
            yield from ((code if name.partition(".")[0] in own else None, name) for name in caller.values())

    def attributes(self) -> Iterator[tuple[int, str]]:
        """Each attribute's name, with the id of the object that has it."""
        for caller in self._callers.values():
            for owner, _, attribute in (name.rpartition(".") for name in caller.names if "." in name):
                yield id(caller.value(owner, Scope(caller.frame))), attribute

    def restore(self, value: Any, guide: Guide) -> None:
        for key, caller in self._callers.items():
            scope, saved = Scope(caller.frame), value.get(key, {})
            if not caller.carried:
                saved = {name: each for name, each in saved.items() if name in caller.names}
            path = f"{self.name}/{key}"
            caller.assign(
                {
                    name: self.merge(caller.value(name, scope), each, f"{path}/{name}", guide)
                    for name, each in saved.items()
                }
            )
