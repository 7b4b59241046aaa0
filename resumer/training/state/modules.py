"""Save and restore a tracked model. Its state has the names that it has when bare, whatever it is wrapped in."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from resumer.checkpoint.format import sharded
from resumer.checkpoint.format.trees import State
from resumer.errors import Refused
from resumer.training.state.base import Adapter, is_same_state

_WRAPPER_NAMES = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_WRAPPERS = ("DistributedDataParallel", "DataParallel", "DeepSpeedEngine")
_LISTED = 8


class Model(Adapter):
    """Saves a module's `state_dict`, under the keys that it has without wrappers."""

    is_standard = True

    def get(self) -> Any:
        names = Names(self.target)
        return {names.bare(key): value for key, value in self.target.state_dict().items()}

    def set(self, value: Any) -> None:
        """Load a state that has bare keys into the model, which may be wrapped. Refuse one that does not fit."""
        names = Names(self.target)
        state = self.target.state_dict()
        live = {names.bare(key): part for key, part in state.items()}
        _require_fit(self.name, value, live)
        if is_same_state(live, value):  # As a rule it was read in place, and no load hook has to run.
            return
        for key in state:
            saved = value[names.bare(key)]
            if sharded.is_dtensor(state[key]) and not sharded.is_dtensor(saved):  # as after an import
                saved = sharded.cut_like(state[key], saved)
            state[key] = saved
        self.target.load_state_dict(state)

    def classify(self, state: State, added: Iterable[str]) -> None:
        state.writable.update(added)
        for key, parameter in parameters(self.target).items():
            name = f"{self.name}/{key}"
            state.optimizer_owned.add(name)
            if not parameter.requires_grad:
                state.frozen.add(name)


class FlatModel(Model):
    """A model whose parameters a library has flattened and split. `get` gives `sharded.Flat` for each of those."""

    is_split_by_rank = True
    is_flat = True

    def set(self, value: Any) -> None:
        live = {
            key: part.local if isinstance(part, sharded.Flat) else part for key, part in self.get().items()
        }
        _require_fit(self.name, value, live)
        with torch.no_grad():
            for key, tensor in live.items():
                if isinstance(tensor, torch.Tensor) and tensor.data_ptr() != value[key].data_ptr():
                    tensor.copy_(value[key])

    def classify(self, state: State, added: Iterable[str]) -> None:
        state.writable.update(added)
        names = Names(self.target)
        buffers = {
            f"{self.name}/{names.bare(key)}" for key, _ in self.target.named_buffers(remove_duplicate=False)
        }
        state.optimizer_owned.update(name for name in added if name not in buffers)


class Names:
    """Turns a key of a wrapped model into that of the bare one."""

    def __init__(self, module: nn.Module) -> None:
        # "module" is dropped only below a real wrapper: an AveragedModel has a child of that name too.
        children = module.named_modules(remove_duplicate=False)
        paths = (path for path, child in children if _is_wrapper(child.__class__))
        self._prefixes = sorted(
            (_plain(f"{path}.module.".lstrip(".")) for path in paths), key=len, reverse=True
        )

    def bare(self, key: str) -> str:
        key = _plain(key)
        for prefix in self._prefixes:
            if key.startswith(prefix):
                key = prefix.removesuffix("module.") + key[len(prefix) :]
        return key


@functools.cache
def _is_wrapper(cls: Any) -> bool:
    return any(base.__name__ in _WRAPPERS for base in cls.__mro__)


def _plain(key: str) -> str:
    """Return a key without the parts that `torch.compile`, activation checkpointing and FSDP add."""
    if "_orig_mod" not in key and "_wrapped_module" not in key:
        return key
    return ".".join(part for part in key.split(".") if part not in _WRAPPER_NAMES)


def bare(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield a model's modules with their bare keys. A wrapper comes ahead of what it wraps, and has the same key."""
    names = Names(model)
    return ((names.bare(f"{path}.x".lstrip("."))[:-2], module) for path, module in model.named_modules())


def parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return a model's parameters by their bare keys."""
    names = Names(module)
    return {names.bare(key): parameter for key, parameter in module.named_parameters()}


def form(value: object) -> str | None:
    """Return a tensor's shape and dtype as messages show them."""
    return f"{list(value.shape)} {str(value.dtype)[6:]}" if isinstance(value, torch.Tensor) else None


def _require_fit(name: str, saved: Mapping[str, Any], live: Mapping[str, Any]) -> None:
    """Refuse a saved state whose keys, shapes or dtypes differ from the live one's."""
    missing = [key for key in live if key not in saved]
    unexpected = [key for key in saved if key not in live]
    reshaped = [
        f"{key} (saved {form(saved[key])}, now {form(value)})"
        for key, value in live.items()
        if key in saved and not key.endswith("_extra_state") and form(value) != form(saved[key])
    ]
    groups = {"Missing from the checkpoint": missing, "Unexpected in it": unexpected, "Reshaped": reshaped}
    lines = [f"{title}: {_some(keys)}" for title, keys in groups.items() if keys]
    if lines:
        cause = _likely_cause(missing, unexpected)
        lines.append(f"Likely cause: {cause}. Undo that, or pass --fresh to start a new run.")
        raise Refused("\n".join([f"the checkpoint's {name} does not fit the script's.", *lines]))


def _likely_cause(missing: list[str], unexpected: list[str]) -> str:
    for longer, shorter, side in ((missing, unexpected, "script's"), (unexpected, missing, "checkpoint's")):
        if longer and shorter and longer[0].endswith("." + shorter[0]):
            return f"the {side} keys have the prefix {longer[0].removesuffix(shorter[0])!r}, from another wrapper"
    if missing and unexpected:
        return "layers were renamed, or this is another model"
    if missing or unexpected:
        return f"layers were {'added to' if missing else 'removed from'} the model"
    return "a width, the size of the vocabulary or the dtype has changed"


def _some(keys: list[str]) -> str:
    """Return the first few keys as text, and how many more there are."""
    return ", ".join(keys[:_LISTED]) + (f" and {len(keys) - _LISTED} more" if len(keys) > _LISTED else "")
