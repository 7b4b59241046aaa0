"""Write a job as it was understood. `load_recorded` reads the result back to the same job."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

import yaml

from resumer.job import secrets
from resumer.job.spec import Job


def render(job: Job, origins: Mapping[str, str] | None = None) -> str:
    """Return the job as YAML. With `origins`, each value gets a comment that says where it was set."""
    rows = list(_rows(job, ""))
    if origins is None:
        return "".join(f"{line}\n" for line, _ in rows)
    comments = {key: " ".join(origins.get(key, "default").splitlines()) for _, key in rows if key}
    return "".join(f"{line:44} # {comments[key]}\n" if key else f"{line}\n" for line, key in rows)


def _rows(section: Any, prefix: str) -> Iterator[tuple[str, str | None]]:
    indent = "  " if prefix else ""
    for item in fields(section):
        key = item.metadata["key"]
        value = getattr(section, item.name)
        if value is None or value in ((), {}):
            continue
        if key.shape == "section":
            yield f"{item.name}:", None
            yield from _rows(value, f"{item.name}.")
        elif key.shape == "table":
            yield f"{indent}{item.name}:", None
            for name, text in (secrets.hidden_in(value) if item.name == "env" else value).items():
                yield (
                    f"{indent}  {name}: {_quoted(text)}",
                    f"{prefix}{item.name}.{name}",
                )
        elif key.shape == "scalar":
            yield f"{indent}{item.name}: {_quoted(key.show(value))}", prefix + item.name
        else:
            yield f"{indent}{item.name}: [{', '.join(map(_quoted, value))}]", prefix + item.name


def _quoted(value: object) -> str:
    if not isinstance(value, str):
        return json.dumps(value)
    retyped = re.fullmatch(r"(?i)null|true|false|yes|no|on|off|-+|[-+.0-9_e]+", value)
    if re.fullmatch(r"[1-9][0-9]*", value) or (re.fullmatch(r"[\w/.+-][\w/.+=-]*", value) and not retyped):
        return value
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=sys.maxsize).rstrip("\n")
