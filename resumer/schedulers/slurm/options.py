"""A job file's text as options of sbatch and srun."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from resumer.job import values

_FLAGS = {"exclusive", "contiguous", "hold", "overcommit", "oversubscribe", "spread-job", "use-min-nodes"}
_FLAGS |= {"requeue", "no-requeue", "reboot", "nice", "get-user-env"}


def flag_or_text(name: str, text: str) -> str | bool:
    if name in _FLAGS and not (name == "nice" and text.isdigit()):
        with contextlib.suppress(ValueError):
            return values.switch(text)
    return {"true": True, "false": False}.get(text.lower(), text) if name != "comment" else text


def flags(options: Mapping[str, str | bool]) -> list[str]:
    given = ((name, value) for name, value in options.items() if value is not False)
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in given]
