"""Read YAML into a tree of text that remembers where each piece came from.

Scalars are never retyped: YAML 1.1 would turn `4:00:00` into 14400, `010` into 8 and `no` into False.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

import yaml

from resumer.errors import InputError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 50_000  # after aliases are expanded

_NO_BREAK = "The file has no-break spaces, as after a paste from a web page. Use plain ones."


@dataclass(frozen=True)
class YamlNode:
    value: str | list[YamlNode] | dict[str, YamlNode]
    where: str
    null: bool = False

    def error(self, key: str, problem: str) -> InputError:
        return InputError(f"{self.where}: {key}: {problem}")


def read(path: Path) -> dict[str, YamlNode]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES // 1024} KiB, so it is not a job file.")
    try:
        root = parse(raw.decode(json.detect_encoding(raw)), str(path))  # YAML has the same encodings as JSON.
    except UnicodeDecodeError as error:
        # One-byte encodings cannot be told apart, and a wrong guess would change a path in silence.
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: the text is not UTF-8 or UTF-16. Save the file as UTF-8.") from None
    if root.null:
        return {}
    if not isinstance(root.value, dict):
        raise InputError(f"{root.where}: expected `key: value` lines, such as `script: train.py`.")
    return root.value


def parse(text: str, source: str) -> YamlNode:
    try:
        _check_depth(text, source)
        documents = [d for d in yaml.compose_all(text, yaml.SafeLoader) if not d.tag.endswith(":null")]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = ", ".join(part for part in (error.context, error.problem) if part)
        line = mark.line + 1 if mark else 1
        raise InputError(f"{source}:{line}: not YAML: {problem}. {_hint(text, problem)}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"{source}:{line}: a control character is in the file. Remove it.") from None
    except (ValueError, OverflowError) as error:  # an escape such as "\U99999999"
        raise InputError(f"{source}: not YAML: {error}.") from None
    if len(documents) > 1:
        raise InputError(f"{source}:{documents[1].start_mark.line + 1}: a second document. Use one per file.")
    return _Builder(source).build(documents[0], 0) if documents else YamlNode("", source, null=True)


def _hint(text: str, problem: str) -> str:
    if "'\\t'" in problem:
        return "Indent with spaces."
    if "'`'" in problem and "```" in text:
        return "Remove the lines with ```."
    return _NO_BREAK if "\xa0" in text else "Quote text that holds : # [ ] { } * or %."


def _check_depth(text: str, source: str) -> None:
    """Refuse deep nesting. The composer recurses, so this reads the flat stream of events."""
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise InputError(f"{source}:{line}: nested more than {MAX_DEPTH} deep.")


class _Builder:
    def __init__(self, source: str) -> None:
        self.source = source
        self.count = 0

    def where(self, node: yaml.Node) -> str:
        return self.source if self.source.startswith("--") else f"{self.source}:{node.start_mark.line + 1}"

    def build(self, node: yaml.Node, depth: int) -> YamlNode:
        where = self.where(node)
        self.count += 1
        if self.count > MAX_VALUES or depth > MAX_DEPTH:
            raise InputError(f"{where}: aliases expand past {MAX_VALUES} values or {MAX_DEPTH} levels.")
        if not node.tag.startswith("tag:yaml.org,2002:") or "python/" in node.tag:
            raise InputError(f"{where}: the tag {node.tag} means nothing here. Quote text that starts with !")
        if isinstance(node, yaml.SequenceNode):
            return YamlNode([self.build(item, depth + 1) for item in node.value], where)
        if isinstance(node, yaml.MappingNode):
            return YamlNode(self.mapping(node, depth), where)
        if any(char == "\0" or "\ud800" <= char <= "\udfff" for char in node.value):
            raise InputError(f"{where}: the text holds a character that no program can be given.")
        return YamlNode(node.value, where, null=node.tag.endswith(":null"))

    def mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, YamlNode]:
        merged: dict[str, YamlNode] = {}
        own: dict[str, YamlNode] = {}
        for key_node, value_node in node.value:
            key = self.build(key_node, depth + 1)
            value = self.build(value_node, depth + 1)
            if not isinstance(key.value, str):
                raise InputError(f"{key.where}: a key must be plain text. Quote text that holds {{ or [.")
            if key_node.tag.endswith(":merge"):
                for part in value.value if isinstance(value.value, list) else [value]:
                    if not isinstance(part.value, dict):
                        raise key.error("<<", "only a mapping can be merged.")
                    merged = {**part.value, **merged}
            elif key.value in own:
                raise key.error(key.value, f"is already set at {own[key.value].where}. Keep one of them.")
            else:
                own[key.value] = YamlNode(value.value, key.where, value.null)
        return {**merged, **own}
