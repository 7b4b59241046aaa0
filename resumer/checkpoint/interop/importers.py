"""Read other tools' checkpoints without running any code that is in them, and make their state step 0 of a run."""

from __future__ import annotations

import collections
import io
import pathlib
import pickle
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from resumer.checkpoint import check
from resumer.checkpoint.directory_store import DirectoryStore
from resumer.checkpoint.format import manifest, tensors
from resumer.checkpoint.format.manifest import FORMAT, Manifest
from resumer.checkpoint.format.trees import State
from resumer.checkpoint.writer import Part
from resumer.errors import InputError
from resumer.rundir import files
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Saved

_PREFIXES = ("module.", "_orig_mod.")
_MODEL_KEYS = ("state_dict", "model_state_dict", "model_state")

# All that a torch.distributed.checkpoint's `.metadata`, which is a pickle, has a need for.
_METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "TensorStorageMetadata", "BytesStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "MetadataIndex", "StorageMeta", "_MEM_FORMAT_ENCODING"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
}


@dataclass
class Imported:
    objects: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def read(path: Path, name: str) -> Imported:
    """Read a file or a folder. Plain weights get `name`. A dict of several objects keeps its own names."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if (path / "run.json").exists() or check.is_ours(
        path.parent if manifest.is_our_file(path.name) else path
    ):
        raise InputError(
            f"{path} is resumer's own. `resumer fork RUN NEW_DIR --step N` starts a run from it, with all its state.\n"
            "For its weights alone, `resumer export` them, and import that file."
        )
    found = Imported()
    content = _read_folder(path, found) if path.is_dir() else _read_file(path)
    if not isinstance(content, Mapping) or not content:
        raise InputError(
            f"{path} holds a {type(content).__name__}, and not a dict of weights or of state dicts."
        )
    if _is_weights(content):
        content = {name: content}
    for key, value in content.items():
        tracked = name if key in _MODEL_KEYS and name not in content else str(key).removesuffix("_state_dict")
        if isinstance(value, Mapping) and value and tracked.isidentifier():
            found.objects[tracked] = _unwrapped(tracked, dict(value), found)
        else:
            found.notes.append(f"{key} is no state dict, and was left out.")
    if not found.objects:
        raise InputError(f"{path} holds no weights. Its keys are: {', '.join(map(str, content))}.")
    return found


def _is_weights(content: Mapping[Any, Any]) -> bool:
    return all(
        isinstance(value, torch.Tensor) or str(key).endswith("_extra_state") for key, value in content.items()
    )


def _unwrapped(name: str, state: dict[Any, Any], found: Imported) -> dict[Any, Any]:
    while _is_weights(state):
        prefix = next((p for p in _PREFIXES if all(str(key).startswith(p) for key in state)), None)
        if prefix is None:
            break
        state = {key.removeprefix(prefix): value for key, value in state.items()}
        found.notes.append(f"Every key of {name} began with {prefix!r}, from a wrapper. That was removed.")
    return state


def _read_file(path: Path) -> Any:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except (
        SafetensorError,
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        ValueError,
        KeyError,
        IndexError,
    ) as error:
        if culprit := re.search(r"GLOBAL (\S+)", str(error)):
            raise InputError(
                f"{path} needs {culprit[1]}, and loading that could run code. Save only tensors and plain values."
            ) from None
        raise InputError(f"{path} is damaged, or neither a safetensors nor a torch.save file.") from None


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if module.startswith("pathlib") and name in ("PosixPath", "PurePosixPath"):
            return pathlib.PurePosixPath
        if name not in _METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"it needs {module}.{name}, and loading that could run code")
        return super().find_class(module, name)


def _read_folder(path: Path, found: Imported) -> dict[Any, Any]:
    if not (path / ".metadata").exists():
        raise InputError(
            f"{path} has no .metadata, so it is not a whole torch.distributed.checkpoint folder.\n"
            "Rank 0 writes that file last. If the save did finish, it is on the disk of rank 0's node."
        )
    try:
        with files.open_plain(path / ".metadata") as file:
            metadata = _MetadataUnpickler(file).load()
        _require_files(path, metadata)
        pieces = collections.defaultdict(list)
        for index, place in metadata.storage_data.items():
            pieces[index.fqn].append((index.offset, place))
        state: dict[Any, Any] = {}
        for key, described in metadata.state_dict_metadata.items():
            try:
                _put(
                    state,
                    (metadata.planner_data or {}).get(key, (key,)),
                    _value(path, described, pieces[key]),
                )
            except pickle.UnpicklingError:
                found.notes.append(
                    f"{key} is a Python object, whose loading could run code, and was left out."
                )
    except (
        pickle.UnpicklingError,
        EOFError,
        AttributeError,
        TypeError,
        ValueError,
        IndexError,
        RuntimeError,
    ) as error:
        raise InputError(
            f"{path} cannot be read as a torch.distributed.checkpoint folder: {error}."
        ) from None
    return _with_lists(state)  # type: ignore[no-any-return]


def _require_files(path: Path, metadata: Any) -> None:
    ends: dict[str, int] = {}
    for place in metadata.storage_data.values():
        if "/" in place.relative_path:
            raise ValueError(f"it refers to {place.relative_path}, outside the folder")
        ends[place.relative_path] = max(ends.get(place.relative_path, 0), place.offset + place.length)
    if missing := sorted(name for name in ends if not (path / name).exists()):
        ranks = sorted({int(match[1]) for name in missing if (match := re.match(r"__(\d+)_", name))})
        raise InputError(
            f"{path} lacks {len(missing)} of its {len(ends)} files, such as {missing[0]}: those of ranks {ranks}.\n"
            "Most likely the folder was not shared, and those ranks wrote to their own nodes' disks. Copy their "
            "files here from the same path on those nodes."
        )
    if short := [name for name, end in ends.items() if (path / name).stat().st_size < end]:
        raise InputError(f"{path / short[0]} is cut short. Copy it again, or use another checkpoint.")


def _value(folder: Path, described: Any, pieces: list[tuple[Any, Any]]) -> Any:
    values = []
    for offset, place in pieces:
        with files.open_plain(folder / place.relative_path) as file:
            file.seek(place.offset)
            values.append((offset, torch.load(io.BytesIO(file.read(place.length)), "cpu", weights_only=True)))
    if not hasattr(described, "size"):
        return values[0][1]
    if sum(piece.numel() for _, piece in values) != described.size.numel():
        raise ValueError("the shards of a tensor do not add up to it")
    tensor = torch.empty(described.size, dtype=described.properties.dtype)
    for offset, piece in values:
        tensor[tuple(slice(start, start + n) for start, n in zip(offset, piece.shape, strict=True))] = piece
    return tensor


def _put(state: dict[Any, Any], path: tuple[Any, ...], value: Any) -> None:
    for key in path[:-1]:
        state = state.setdefault(key, {})
    state[path[-1]] = value


def _with_lists(value: Any) -> Any:
    """Turn dicts with the keys 0, 1, 2 and so on back into the lists that the format has flattened."""
    if type(value) is not dict:
        return value
    if value and all(number in value for number in range(len(value))):
        return [_with_lists(value[number]) for number in range(len(value))]
    return {key: _with_lists(item) for key, item in value.items()}


def adopt(run: RunDir, objects: Mapping[str, Any], ranks: int, logical: bool, nodes: int) -> list[str]:
    """Write the objects as step 0 of a run, and return why some were left out."""
    state = State()
    notes = []
    for name, value in objects.items():
        try:
            State().add(name, value)
        except InputError as error:
            notes.append(f"{str(error).splitlines()[0]} {name} was left out.")
        else:
            state.add(name, value)
    part = Part(
        state, tensors.fingerprint_all(state.tensors), {rank: State() for rank in range(ranks)}, ranks
    )
    workspace = DirectoryStore(run, 0)
    workspace.fence()
    draft = workspace.begin(0, 0)
    entries = part.write(draft, 0, None, False, lambda: None)
    started_with = {"imported": True, "logical_ranks": ranks if logical else None}
    record = Manifest(
        FORMAT, run.identity().id, 0, ranks, time.time(), entries, 0, nodes, ranks, started_with
    )
    draft.commit(record)
    workspace.leave()
    run.write_saved(Saved(0, record.created, 0, 0.0, record.size))
    return notes
