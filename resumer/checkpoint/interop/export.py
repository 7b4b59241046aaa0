"""Write a checkpoint in the formats that other tools read."""

from __future__ import annotations

import contextlib
import os
import shutil
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict_saver import save

from resumer.checkpoint.interop import load
from resumer.checkpoint.reader import Checkpoint
from resumer.errors import InputError, ResumerError
from resumer.rundir.layout import token

TORCH_SUFFIXES = (".pt", ".pth", ".bin")
_FULL_BYTES = 1024**2


def export(checkpoint: Checkpoint, target: Path, name: str | None) -> str:
    """Write the checkpoint in the format that the target's suffix names, and return words for what was written."""
    if os.path.lexists(target):
        raise InputError(f"{target} exists. Remove it, or name another file.")
    if (
        target.suffix
        and target.suffix[1:].isalpha()
        and target.suffix not in (".safetensors", ".dcp", *TORCH_SUFFIXES)
    ):
        raise InputError(
            f"{target.suffix} is not a format that resumer writes. Use .safetensors or .pt for the weights, "
            "or a name with no suffix for a torch.distributed.checkpoint folder."
        )
    if target.suffix not in (".safetensors", *TORCH_SUFFIXES):
        if len(load.stages(checkpoint)) > 1 or _layout(checkpoint).get("is_flat"):
            raise InputError(
                "the optimizers of this run cannot be joined. Export its weights to a .safetensors file."
            )
        state = {k: v for k, v in load.read(checkpoint, only=name).items() if not k.startswith("_")}
        with _whole_or_nothing(target) as draft:
            _write_folder(_by_parameter_name(state, checkpoint), draft)
        return ", ".join(state)
    name = name or _only_model(checkpoint)
    weights = load.read_weights(checkpoint, name)
    if not isinstance(weights, Mapping) or not any(
        isinstance(value, torch.Tensor) for value in weights.values()
    ):
        raise InputError(
            f"the checkpoint has no weights named {name}. It has: {', '.join(_names(checkpoint))}."
        )
    with _whole_or_nothing(target) as draft:
        if target.suffix == ".safetensors":
            _write_safetensors(weights, draft)
        else:
            torch.save(dict(weights), draft)
    return name


def _names(checkpoint: Checkpoint) -> list[str]:
    return [name for name in checkpoint.shared().under(checkpoint.own(0)).trees if name[0] not in "._"]


def _layout(checkpoint: Checkpoint) -> dict[str, Any]:
    found: dict[str, Any] = load.internal(checkpoint, load.LAYOUT) or {
        "models": ["model"],
        "optimizers": {},
    }
    return found


def _only_model(checkpoint: Checkpoint) -> str:
    models: list[str] = _layout(checkpoint)["models"]
    if "model" in models or len(models) == 1:
        return "model" if "model" in models else models[0]
    raise InputError(f"which weights? Pass --object with one of: {', '.join(models or _names(checkpoint))}.")


def _by_parameter_name(state: dict[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    """Key each optimizer's state by parameter name and not by number, as torch.distributed.checkpoint does."""
    for name, keys in _layout(checkpoint)["optimizers"].items():
        if name in state and "zero_groups" in state[name]:
            raise InputError(
                f"{name} is a ZeroRedundancyOptimizer, which cannot be joined. Pass --object model."
            )
        if name in state and None not in keys:
            optimizer = state[name]
            optimizer["state"] = {keys[number]: value for number, value in optimizer["state"].items()}
            for group in optimizer["param_groups"]:
                group["params"] = [keys[number] for number in group["params"]]
    return state


@contextlib.contextmanager
def _whole_or_nothing(target: Path) -> Iterator[Path]:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f"draft-{token()}-{target.name}")
    try:
        yield draft
        draft.rename(target)
    except (OSError, RuntimeError, SafetensorError, CheckpointException) as error:
        # Each writer reports a full disk in a way of its own, and torch.save does not even name it.
        full = shutil.disk_usage(target.parent).free < _FULL_BYTES or "No space left" in str(error)
        why = "the disk is full. Free some room, or export to another folder" if full else str(error)
        raise ResumerError(f"{target} could not be written: {why}.") from None
    finally:
        shutil.rmtree(draft) if draft.is_dir() else draft.unlink(missing_ok=True)


def _write_safetensors(weights: Mapping[str, Any], path: Path) -> None:
    if others := [key for key, value in weights.items() if not isinstance(value, torch.Tensor)]:
        raise InputError(f"safetensors holds only tensors, and {others[0]} is not one. Export to a .pt file.")
    # The format has no ties, so each name of a tied tensor gets a copy, and any loader finds its key.
    seen: set[int] = set()
    separate = {}
    for key, tensor in weights.items():
        separate[key] = (tensor.clone() if tensor.data_ptr() in seen else tensor).detach().contiguous()
        seen.add(tensor.data_ptr())
    save_file(separate, path, metadata={"format": "pt"})


def _write_folder(state: dict[str, Any], path: Path) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns that there is no process group.
        save(state, checkpoint_id=path, no_dist=True)
