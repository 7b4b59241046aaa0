"""DTensors and flat shards: each rank stores its own shard, with where that shard lies in the whole."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

FLAT = "flat"


@dataclass(frozen=True)
class Flat:
    """A run of a flattened tensor's elements, as FSDP1 and ZeRO 3 keep them."""

    local: torch.Tensor
    offset: int
    shape: torch.Size

    def description(self) -> dict[str, Any]:
        return {
            "shape": [self.shape.numel()],
            "layout": FLAT,
            "offset": [self.offset],
            "form": list(self.shape),
        }


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # If it is not imported, there are none.
    return module is not None and isinstance(value, module.DTensor)


def local(value: Any) -> torch.Tensor:
    """Return this rank's shard of a DTensor. Any other tensor is all local."""
    shard: torch.Tensor = value.detach().to_local() if is_dtensor(value) else value.detach()
    return shard


def layout(value: Any) -> str:
    mesh = value.device_mesh
    return f"{tuple(mesh.shape)} {mesh.mesh_dim_names} {value.placements}"


def describe(value: Any) -> dict[str, Any]:
    partial = any(placement.is_partial() for placement in value.placements)
    return {
        "shape": list(value.shape),
        "stride": list(value.stride()),
        "layout": layout(value),
        "offset": None if partial else _offset(value.shape, value.device_mesh, value.placements),
    }


@functools.lru_cache(maxsize=4096)
def _offset(shape: torch.Size, mesh: Any, placements: Any) -> list[int]:
    # Private, but torch.distributed.checkpoint places shards by it, and there is no public equal.
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return list(compute_local_shape_and_global_offset(shape, mesh, placements)[1])


def like(model: Any, shard: torch.Tensor, description: dict[str, Any]) -> Any:
    """Return a DTensor around the shard, laid out as `model` is."""
    shape = torch.Size(description["shape"])
    stride = tuple(description["stride"])
    # The public `from_local` would move a shard that is offloaded to the CPU to the mesh's device.
    meta = model._spec.tensor_meta._replace(shape=shape, stride=stride, dtype=shard.dtype)
    spec = type(model._spec)(model.device_mesh, model.placements, meta)
    return type(model)(shard, spec, requires_grad=False)


def cut_like(model: Any, whole: torch.Tensor) -> Any:
    """Return this rank's shard of a tensor that every rank holds whole."""
    from torch.distributed.tensor import distribute_tensor

    cut = distribute_tensor(whole, model.device_mesh, model.placements, src_data_rank=None)
    return like(cut, local(cut).to(local(model).device), describe(cut))


def nodes(tree: Any) -> Iterator[list[Any]]:
    """Yield the path, description and shard of each DTensor in a tree."""
    if isinstance(tree, dict) and "dtensor" in tree:
        yield tree["dtensor"]
    elif isinstance(tree, (dict, list)):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from nodes(child)
