"""A JSON Schema of job files, for editors. It knows the keys; `load` alone judges the values."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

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


def schema() -> dict[str, Any]:
    top = _section(Job)
    top["properties"]["sweep"] = _SWEEP
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "resumer job file",
        "patternProperties": {r"^(x-|_|\.)": {}},
        "oneOf": [{"required": ["script"]}, {"required": ["module"]}],
        **top,
    }


def _section(section: Any) -> dict[str, Any]:
    properties = {}
    for item in fields(section):
        key = item.metadata["key"]
        body: dict[str, Any]
        if key.shape == "section":
            body = _section(item.default_factory)
        elif key.shape == "table":
            body = {"type": ["object", "null"], "additionalProperties": _SCALAR}
        else:
            body = _SCALAR if key.shape == "scalar" else _VALUE
        properties[item.name] = {"description": key.help, **body}
    return {"type": "object", "additionalProperties": False, "properties": properties}
