"""gloo stands in for NCCL, on the same bytes."""

import functools
import warnings

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map

from mock_cuda.kernels import on_host

_OPERATORS = ("allreduce_", "broadcast_", "allgather_", "_allgather_base_", "_reduce_scatter_base_")
_OPERATORS += ("alltoall_base_", "barrier")
sent = dict.fromkeys(_OPERATORS, 0)
"""Bytes of GPU tensors, by operator."""

_kept = {"backend": "gloo"}


def _collective(name, *args):
    sent[name] += sum(each.nbytes for each in tree_leaves(args) if isinstance(each, torch.Tensor))
    return getattr(torch.ops.c10d, name).default(*tree_map(on_host, args))


def install():
    join, subgroups = dist.init_process_group, dist.new_subgroups_by_enumeration

    def init_process_group(backend=None, **options):
        _kept["backend"] = backend or "cpu:gloo,cuda:nccl"
        join("gloo", **{**options, "device_id": None})

    dist.init_process_group, dist.is_nccl_available = init_process_group, lambda: True
    dist.get_backend_config = lambda group=None: str(dist.BackendConfig(_kept["backend"]))
    dist.new_subgroups_by_enumeration = lambda ranks, backend: subgroups(ranks, backend="gloo")
    dist.Logger.set_runtime_stats_and_log = lambda self: None  # It wants a CUDA timer.
    _kept["library"] = library = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in _OPERATORS:
            library.impl(name, functools.partial(_collective, name), "CUDA", allow_override=True)
