"""Which device a rank trains on: the GPU that the script has chosen, or else that of its local rank."""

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
    """One rank's current GPU before resumer has chosen."""

    node: str
    gpu: int
    identity: str


def has_nccl() -> bool:
    """Say whether there is a default process group, and it uses NCCL."""
    return dist.is_initialized() and "nccl" in dist.get_backend_config()


class Placement:
    """Make it before the process group is joined: a node with no GPU then fails without waiting for the others."""

    def __init__(self, gpus: bool | None, *, will_join: bool) -> None:
        self._promised, self._local_rank = bool(gpus), int(os.environ.get("LOCAL_RANK", 0))
        self._node = f"{os.uname().nodename} {os.environ.get('GROUP_RANK')}"
        self._without_nccl = not has_nccl() if dist.is_initialized() else not will_join
        self._used_already = cuda.is_started()
        self.wanted = gpus is not False and cuda.count() > 0
        if gpus and not self.wanted:
            raise cuda.missing(int(os.environ.get("LOCAL_WORLD_SIZE", 1)), promised=True)

    def report(self) -> Report | None:
        identity = cuda.identity() if self.wanted else ""
        return Report(self._node, cuda.current().index, identity) if self.wanted else None

    def choose(self, reports: Sequence[Report]) -> torch.device:
        """Given every rank's report. It makes the result the current device."""
        if not self.wanted:
            return HOST
        here = [report for report in reports if report.node == self._node]
        chosen = any(each.gpu for each in here) or len({each.identity for each in here}) > 1
        if chosen or (self._without_nccl and self._used_already):  # Over gloo, ranks may share one GPU.
            device = cuda.current()
        elif len(here) <= cuda.count():
            device = torch.device("cuda", self._local_rank)
        elif self._without_nccl and not self._promised:
            return HOST
        else:
            raise cuda.missing(len(here), promised=self._promised)
        cuda.Cuda(device).check()
        return device
