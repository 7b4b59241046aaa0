"""The variables and attributes that the script has named. They are saved even if the loop leaves them alone."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from resumer.cpython import frames
from resumer.errors import InputError
from resumer.snapshot.contents import ABSENT
from resumer.training.state.adapters import Container

VARIABLES = "_variables"
"""The name under which the tracked variables are stored."""


class _Caller:
    """One function or module that has called `run.track_variables`."""

    def __init__(self, frame: FrameType) -> None:
        self.frame = frame
        self.names: set[str] = set()
        self.takes_all = False
        """True if it gave no names. The walk saves its variables, but a checkpoint may have them here."""

    def values(self) -> dict[str, Any]:
        values = {name: self.value(name) for name in sorted(self.names)}
        return {name: value for name, value in values.items() if value is not ABSENT}

    def value(self, name: str) -> Any:
        """Return the value of a name such as `self.tokens`, or ABSENT."""
        variable, *attributes = name.split(".")
        is_own = variable in frames.own_names(self.frame.f_code)
        value = (frames.variables(self.frame) if is_own else self.frame.f_globals).get(variable, ABSENT)
        for attribute in attributes:
            value = getattr(value, attribute, ABSENT)
        return value

    def assign(self, values: dict[str, Any]) -> None:
        frames.assign(self.frame, {name: value for name, value in values.items() if "." not in name})
        for name, value in values.items():
            owner, _, attribute = name.rpartition(".")
            target = self.value(owner) if owner else ABSENT
            if target is not ABSENT:
                setattr(target, attribute, value)


class Variables(Container):
    """The adapter for all named variables. Its state has a dict of values for each caller."""

    def __init__(self) -> None:
        self.name = VARIABLES
        self.callers: dict[str, _Caller] = {}

    @property
    def names(self) -> list[str]:
        return list(itertools.chain.from_iterable(caller.names for caller in self.callers.values()))

    @property
    def target(self) -> dict[str, dict[str, Any]]:
        return {key: caller.values() for key, caller in self.callers.items()}

    def add(self, frame: FrameType, names: Sequence[str]) -> None:
        """Track these variables of the function or module that runs in this frame."""
        code = frame.f_code
        known = frames.assigned_names(code) | frame.f_globals.keys()
        for name in names:
            if not isinstance(name, str) or name.partition(".")[0] not in known:
                raise InputError(
                    f"run.track_variables got {name!r}, which is not the name of a variable of {code.co_name}.\n"
                    'Give the names as text, as in run.track_variables("best_loss", "self.tokens").'
                )
        key = str(frame.f_globals.get("__name__")) if code.co_name == "<module>" else code.co_name
        if key not in self.callers or self.callers[key].frame is not frame:
            self.callers[key] = _Caller(frame)
        self.callers[key].names.update(names)
        self.callers[key].takes_all |= not names

    def set(self, value: Any, prepare: Callable[[Any, str], Any] = lambda live, path: live) -> None:
        """Restore the variables. `prepare` gets each live value and its path, and returns what to merge into."""
        for key, caller in self.callers.items():
            merged = {}
            for name, saved in value.get(key, {}).items():
                if caller.takes_all or name in caller.names:
                    path = f"{self.name}/{key}/{name}"
                    merged[name] = self.merge(prepare(caller.value(name), path), saved, path)
            caller.assign({name: new for name, new in merged.items() if new is not ABSENT})
