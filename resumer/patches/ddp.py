"""Make the order in which DDP adds up gradients the same in every step.

DDP reduces its first step in one bucket, then regroups the buckets by the order in which that step's
gradients became ready. An all-reduce adds the ranks' values in an order that depends on their place in
the bucket. So the first step after a restart rounds differently from the same step of a continuous run.

Here the regrouping is done at once, in reverse order of the parameters. That is close to the order of the
backward pass, so reduction still overlaps it, and the backend's own all-reduce and any hook stay in use.
All private names of DDP that resumer needs are in this file.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from resumer.cpython import garbage
from resumer.patches import base

_DDP_METHODS = {
    "_build_params_for_reducer": "self",
    "_remove_autograd_hooks": "self",
    "_ddp_init_helper": "self, parameters, expect_sparse_gradient, param_to_name_mapping, static_graph",
    "_build_debug_param_to_name_mapping": "self, parameters",
}
_REDUCER_METHODS = {
    "_set_static_graph": "self",
    "_set_mixed_precision_param_dtype": "self, dtype",
    "_push_all_rebuilt_params": "self",
    "_rebuild_buckets": "self",
}

OVERRIDDEN = ("register_comm_hook", "_register_builtin_comm_hook")
"""The methods that `register_only_hook` replaces in a wrapper."""

_OPTIONS: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def _regroups(ddp: Any) -> bool:
    """Return whether DDP would regroup this wrapper's buckets after its first step."""
    return bool(ddp.static_graph or not ddp.find_unused_parameters)


def rebuild(ddp: Any) -> None:
    """Give a wrapper a new reducer, whose buckets have their final order. All ranks must call it.

    With `gradient_as_bucket_view`, the gradients that exist become views of the new buckets.
    """
    if not hasattr(ddp, "reducer"):
        return
    base.require(ddp, "_comm_hooks", "_has_rebuilt_buckets", "logger", "mixed_precision")
    parameters, sparse = ddp._build_params_for_reducer()
    if _regroups(ddp):
        parameters = parameters[::-1]
        sparse = sparse[::-1]
    # A reducer regroups in the order of the list that it was built with, so it has to be built anew.
    ddp._remove_autograd_hooks()
    del ddp.reducer, ddp.logger
    ddp._ddp_init_helper(
        parameters, sparse, ddp._build_debug_param_to_name_mapping(parameters), ddp.static_graph
    )
    if ddp.static_graph:
        ddp.reducer._set_static_graph()
        ddp._static_graph_delay_allreduce_enqueued = False
    if ddp.mixed_precision is not None:
        ddp.reducer._set_mixed_precision_param_dtype(ddp.mixed_precision.param_dtype)
    hooks = ddp._comm_hooks
    ddp._comm_hooks = []
    for hook, state in hooks:
        DistributedDataParallel.register_comm_hook(ddp, state, hook)
    ddp.reducer._push_all_rebuilt_params()
    ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()


class Wrappers:
    """List every DDP wrapper in this process. Scripts often track the bare model, which does not lead to it."""

    def __init__(self) -> None:
        self.references: list[weakref.ref[DistributedDataParallel]] = []

    def __iter__(self) -> Iterator[DistributedDataParallel]:
        wrappers = (reference() for reference in self.references)
        return (ddp for ddp in wrappers if ddp is not None)


def install(
    wrappers: Wrappers, *, fix: bool, search: bool, then: Callable[[Any], None] = lambda _: None
) -> base.Undo:
    """Collect each new wrapper, and with `search` those that exist. With `fix`, fix their buckets.

    `then` is called with each wrapper.
    """
    if fix:
        base.require(DistributedDataParallel, **_DDP_METHODS)
        base.require(torch.distributed.Reducer, **_REDUCER_METHODS)  # type: ignore[attr-defined]
    construct = DistributedDataParallel.__init__

    def adopt(ddp: DistributedDataParallel) -> None:
        wrappers.references.append(weakref.ref(ddp))
        if fix and _regroups(ddp):
            rebuild(ddp)
        then(ddp)

    @functools.wraps(construct)
    def construct_and_adopt(ddp: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        construct(ddp, *args, **kwargs)
        adopt(ddp)
        arguments = inspect.signature(construct).bind(ddp, *args, **kwargs).arguments
        _OPTIONS[ddp] = {
            "arguments": {name: value for name, value in arguments.items() if name not in ("self", "module")},
            "reduced": _trained(ddp.module),
            "own hooks": len(_hooks(ddp)),
        }

    if search:
        for existing in garbage.instances(DistributedDataParallel):
            adopt(existing)
    return base.replace(DistributedDataParallel, "__init__", construct_and_adopt)


def options_of(ddp: Any) -> dict[str, Any] | None:
    """Return what `complete` needs to make this wrapper again. None for a copy, which had no constructor."""
    if ddp not in _OPTIONS:
        return None
    options = _OPTIONS[ddp]
    return {**options, "hooks": _hooks(ddp)[options["own hooks"] :]}


def complete(ddp: Any, options: dict[str, Any]) -> None:
    """Run the constructor of a wrapper that so far has only its module and the script's attributes. Collective."""
    attributes = dict(vars(ddp))
    trained = _trained(ddp.module)
    _train_only(ddp.module, options["reduced"])
    # Each rank has restored its own weights and buffers, which rank 0's must not replace.
    DistributedDataParallel.__init__(ddp, ddp.module, **{**options["arguments"], "init_sync": False})
    _train_only(ddp.module, trained)
    vars(ddp).update(attributes)
    for hook, state in options["hooks"]:
        ddp.register_comm_hook(state, hook)


def _trained(module: torch.nn.Module) -> list[torch.nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def _train_only(module: torch.nn.Module, parameters: list[torch.nn.Parameter]) -> None:
    module.requires_grad_(False)
    for parameter in parameters:
        parameter.requires_grad_(True)


def register_only_hook(ddp: Any, hook: Callable[..., Any], refuse: Callable[..., None]) -> None:
    """Register a communication hook, and call `refuse` if the wrapper has another, now or later."""
    base.require(ddp, "_comm_hooks", _register_builtin_comm_hook="comm_hook_type, ...")
    if ddp._comm_hooks:
        refuse()
    ddp.register_comm_hook(None, hook)
    vars(ddp).update(dict.fromkeys(OVERRIDDEN, refuse))


def hook_states(ddp: Any) -> list[Any]:
    """Return the state of each communication hook that the wrapper has."""
    return [state for _, state in _hooks(ddp)]


def _hooks(ddp: Any) -> list[Any]:
    return list(getattr(ddp, "_comm_hooks", []))
