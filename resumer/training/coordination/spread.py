"""Send bytes from one rank to all, so that they cross the network once per node."""

from __future__ import annotations

import torch
import torch.distributed as dist

from resumer.training.coordination.group import Group
from resumer.training.coordination.placement import has_nccl


class Spread:
    """Making it and `send` are collective. NCCL knows the nodes by itself, and gloo has to be told."""

    def __init__(self, group: Group, name: str) -> None:
        self._group = group
        self.on_device = group.device.type == "cuda" and has_nccl()
        if not self.on_device:
            nodes: dict[str, list[int]] = {}
            for rank, host in enumerate(group.gather_any(group.host)):
                nodes.setdefault(host, []).append(rank)
            self._nodes, self._here = list(nodes.values()), nodes[group.host]
            self._within = group.subgroup(f"{name}/{self._here[0]}", self._here)
            leaders = [ranks[0] for ranks in self._nodes]
            self._between = group.subgroup(f"{name}/leaders", leaders) if group.rank in leaders else None

    def send(self, data: torch.Tensor, source: int) -> torch.Tensor:
        """`data` is in host memory, and only its size matters on the other ranks. The result may be on the device."""
        if self.on_device:
            mine = source == self._group.rank
            data = data.to(self._group.device) if mine else torch.empty_like(data, device=self._group.device)
            dist.broadcast(data, source)
            return data
        if self._within and source in self._here:
            self._within.broadcast(data, self._here.index(source)).wait()
        if self._between:
            self._between.broadcast(
                data, next(n for n, ranks in enumerate(self._nodes) if source in ranks)
            ).wait()
        if self._within and source not in self._here:
            self._within.broadcast(data, 0).wait()
        return data
