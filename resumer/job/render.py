"""Write jobs out: one job as it was understood, and the JSON Schema of all job files."""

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

_SCALAR = {"type": ["string", "number", "boolean", "null"]}
_LIST = {"type": "array", "items": _SCALAR}
_VALUE = {"anyOf": [_LIST, _SCALAR]}
_SWEEP = {
    "description": "Several runs from one file.",
    "type": "object",
    "additionalProperties": False,
    "properties": {
        "grid": {"type": "object", "additionalProperties": {"type": "array", "items": _VALUE}},
        "list": {"type": "array", "items": {"type": "object", "additionalProperties": _VALUE}},
        "parallel": {"type": "integer", "minimum": 1},
    },
}


def render(job: Job, origins: Mapping[str, str] | None = None) -> str:
    """Return the job as YAML, which `load_recorded` reads back to the same job.

    With `origins`, each value gets a comment that says where it was set.
    """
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


def schema() -> dict[str, Any]:
    """Return the JSON Schema, for editors. It knows the keys, and `load` alone judges the values."""
    top = _section_schema(Job)
    top["properties"]["sweep"] = _SWEEP
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "resumer job file",
        "patternProperties": {r"^(x-|_|\.)": {}},
        "oneOf": [{"required": ["script"]}, {"required": ["module"]}],
        **top,
    }


def _section_schema(section: Any) -> dict[str, Any]:
    properties = {}
    for item in fields(section):
        key = item.metadata["key"]
        body: dict[str, Any]
        if key.shape == "section":
            body = _section_schema(item.default_factory)
        elif key.shape == "table":
            body = {"type": ["object", "null"], "additionalProperties": _SCALAR}
        else:
            body = _SCALAR if key.shape == "scalar" else _VALUE
        properties[item.name] = {"description": key.help, **body}
    return {"type": "object", "additionalProperties": False, "properties": properties}
