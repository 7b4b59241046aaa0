"""Choose the device that a rank trains on: the GPU that the script has chosen, or else that of its local rank."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from resumer.device import cuda
from resumer.device.base import HOST


@dataclass(frozen=True)
class Report:
    """One rank's current GPU, before resumer has chosen."""

    node: str
    gpu: int
    identity: str


def of_own_nodes(reports: Sequence[Report | None]) -> list[list[Report]]:
    """Return for each rank the reports from its node."""
    by_node: dict[str, list[Report]] = {}
    for report in filter(None, reports):
        by_node.setdefault(report.node, []).append(report)
    return [by_node[report.node] if report else [] for report in reports]


def has_nccl() -> bool:
    """Return whether there is a default process group, and it uses NCCL."""
    return dist.is_initialized() and "nccl" in dist.get_backend_config()


class Placement:
    """Chooses this rank's device in two steps: every rank makes a `report`, and `choose` reads its node's.

    Make it before the process group is joined: a node with no GPU then fails without waiting for the others.
    """

    def __init__(self, gpus: bool | None, *, will_join: bool) -> None:
        self._promised = bool(gpus)
        self._local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self._node = f"{os.uname().nodename} {os.environ.get('GROUP_RANK')}"
        self._with_nccl = has_nccl() if dist.is_initialized() else will_join
        self._used_already = cuda.is_started()
        self._uses_gpu = gpus is not False and cuda.count() > 0
        if gpus and not self._uses_gpu:
            raise cuda.missing(int(os.environ.get("LOCAL_WORLD_SIZE", 1)), promised=True)

    def report(self) -> Report | None:
        """Describe this rank's current GPU. Return None if it is to use none."""
        if not self._uses_gpu:
            return None
        return Report(self._node, identity=cuda.identity(), gpu=cuda.current().index)

    def choose(self, here: Sequence[Report]) -> torch.device:
        """Return this rank's device, given the reports from its node, and make it the current device."""
        if not self._uses_gpu:
            return HOST
        is_chosen = any(report.gpu for report in here) or len({report.identity for report in here}) > 1
        if is_chosen or (self._used_already and not self._with_nccl):  # Over gloo, ranks may share one GPU.
            device = cuda.current()
        elif len(here) <= cuda.count():
            device = torch.device("cuda", self._local_rank)
        elif self._with_nccl or self._promised:
            raise cuda.missing(len(here), promised=self._promised)
        else:
            return HOST
        cuda.Cuda(device).check()
        return device
