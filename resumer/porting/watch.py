"""Notice when the program trains: its steps, what else tells its loops apart, and a framework's trainer that begins.

A step is an optimizer's step. Where no optimizer steps, it is a backward pass.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from resumer.patches import base
from resumer.porting import stacks
from resumer.porting.choose import Seen
from resumer.porting.stacks import Stack

_TRAINING_METHODS = {
    "lightning.pytorch.trainer.trainer": "fit",
    "pytorch_lightning.trainer.trainer": "fit",
    "transformers.trainer": "train",
}


class Watch:
    """Calls `on_step` after each step while `is_wanted` says so.

    It is given the stack, and whether this is the second step there. It may be called in any thread or forked child.
    """

    def __init__(self, is_wanted: Callable[[], bool], on_step: Callable[[Stack, bool], None]) -> None:
        self.seen = Seen()
        self._is_wanted = is_wanted
        self._on_step = on_step
        self._patches: contextlib.ExitStack | None = None
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._has_hook = False
        self._backward_passes = 0
        self._steps: dict[Stack, set[tuple[str, int]]] = {}
        """For each place that has stepped: the optimizers, and the counts of backward passes at those times."""
        self._weights_at: dict[Stack, list[float]] = {}
        base.after_import("torch.optim.optimizer", self._follow_optimizers)

    def begin(self) -> None:
        """Note batches, forward passes and backward passes from now on. That slows them down."""
        if self._patches is None:
            self.seen = Seen(self.seen.made_optimizer)
            self._patches = contextlib.ExitStack()
            self._patches.callback(base.after_import("torch", self._follow_passes))

    def end(self) -> None:
        if self._patches is not None:
            self._patches.close()
            self._patches = None

    def _follow_optimizers(self, module: ModuleType) -> None:
        """Note where each optimizer is made, and follow their steps."""
        construct = module.Optimizer.__init__

        @functools.wraps(construct)
        def construct_and_note(optimizer: Any, *args: Any, **options: Any) -> None:
            construct(optimizer, *args, **options)
            self._optimizers.add(optimizer)
            self.seen.made_optimizer.add(stacks.here())
            if not self._has_hook:  # It needs torch's compiler, which is only now imported.
                self._has_hook = True
                importlib.import_module("resumer.patches.optimizer_steps").install(self._optimizer_stepped)

        base.replace(module.Optimizer, "__init__", construct_and_note)

    def _follow_passes(self, torch: Any) -> None:
        """Note where batches are taken, and where forward and backward passes run."""
        assert self._patches is not None

        def unless_compiling(note: Callable[[], None]) -> Callable[..., None]:
            def hook(*_: object) -> None:
                if not torch.compiler.is_compiling() and self._patches is not None:
                    note()

            return hook

        forward = unless_compiling(lambda: self.seen.ran_forward.add(stacks.here()))
        self._patches.callback(torch.nn.modules.module.register_module_forward_pre_hook(forward).remove)
        iterator = torch.utils.data.dataloader._BaseDataLoaderIter
        self._call_before(iterator, "__next__", lambda: self.seen.took_batch.add(stacks.here()))
        # Not `torch.autograd.backward`, which the compiler knows by its identity.
        self._call_before(torch.autograd, "_engine_run_backward", unless_compiling(self._backward_begins))

    def _call_before(self, owner: Any, name: str, note: Callable[[], None]) -> None:
        assert self._patches is not None
        base.require(owner, name)
        plain = getattr(owner, name)

        @functools.wraps(plain)
        def call(*args: Any, **options: Any) -> Any:
            note()
            return plain(*args, **options)

        self._patches.callback(base.replace(owner, name, call))

    def _optimizer_stepped(self, optimizer: object) -> None:
        """Report a step. It is the second there, unless another optimizer only steps on the same gradients."""
        if not self._is_wanted():
            return
        stack = stacks.here()
        earlier = self._steps.setdefault(stack, set())
        same_optimizer = ("optimizer", id(optimizer))
        same_gradients = ("backward passes", self._backward_passes)
        is_second = bool(earlier) and (same_optimizer in earlier or same_gradients not in earlier)
        earlier |= {same_optimizer, same_gradients}
        self._on_step(stack, is_second)

    def _backward_begins(self) -> None:
        """Note a backward pass, and report it as a step if no optimizer makes the steps."""
        torch = sys.modules["torch"]
        if torch._C._current_graph_task_id() != -1 or torch._guards.TracingContext.try_get():
            return  # It is part of another one, or the compiler's.
        stack = stacks.here()
        self.seen.ran_backward.add(stack)
        self._backward_passes += 1
        if self._steps or not self._is_wanted():
            return
        weights = self._sum_weights()
        before = self._weights_at.setdefault(stack, weights)
        # Gradients may be accumulating for an optimizer, unless its weights have changed without it.
        is_second = before is not weights and (not self._optimizers or repr(before) != repr(weights))
        if is_second or not self._optimizers:
            self._on_step(stack, is_second)

    def _sum_weights(self) -> list[float]:
        """Return the sum of each optimizer's first weight that is trained, if that is an ordinary tensor."""
        parameter = sys.modules["torch"].nn.Parameter
        sums = []
        for optimizer in self._optimizers:
            weights = (weight for group in optimizer.param_groups for weight in group["params"])
            first = next((weight for weight in weights if weight.requires_grad), None)
            # Sharded weights come and go during a step.
            if type(first) is parameter and first.untyped_storage().size() and not vars(first):  # type: ignore[union-attr]
                sums.append(first.detach().float().sum().item())  # type: ignore[union-attr]
        return sums


def wrap_trainers(around: Callable[[Any, Callable[..., Any]], Callable[..., Any]]) -> None:
    """Intercept a trainer of Lightning or Transformers as it begins to train, whoever has built it.

    `around` is given the trainer and its bound method, and returns the function to call instead.
    """

    def patch(module: ModuleType) -> None:
        name = _TRAINING_METHODS[module.__name__]
        plain = getattr(module.Trainer, name)

        @functools.wraps(plain)
        def method(trainer: Any, *args: Any, **options: Any) -> Any:
            return around(trainer, functools.partial(plain, trainer))(*args, **options)

        base.replace(module.Trainer, name, method)

    for module in _TRAINING_METHODS:
        base.after_import(module, patch)
