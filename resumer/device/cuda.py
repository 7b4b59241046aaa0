"""CUDA: the choice of a rank's GPU, its streams, pinned memory and generators."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from resumer.device.base import Device, Event
from resumer.errors import BadNode, InputError
from resumer.log import log

_DRIVER = Path("/sys/module/nvidia/version")
_PORTABLE = 1  # cudaHostRegisterPortable


class Cuda(Device):
    """One GPU. `Device` describes each method."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._copies: dict[int, torch.cuda.Stream] = {}

    def bind_thread(self) -> None:
        # A new thread's device is 0, and using a stream from there would make a context on GPU 0.
        torch.cuda.set_device(self.torch)

    def pin(self, buffer: torch.Tensor) -> Callable[[], object]:
        # torch's own pinned memory is rounded up to a power of two, and never given back.
        runtime = torch.cuda.cudart()
        address = buffer.data_ptr()
        if int(runtime.cudaHostRegister(address, buffer.nbytes, _PORTABLE)) == 0:
            process = os.getpid()
            return lambda: os.getpid() == process and runtime.cudaHostUnregister(address)
        with contextlib.suppress(RuntimeError):  # The next kernel reports the error, so let that be ours.
            torch.ones(1, device=self.torch)
        log.warning("host memory could not be pinned, so saves copy from the GPU more slowly.")
        return lambda: None

    def copy(self, source: torch.Tensor, target: torch.Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch)

    def event(self) -> Event:
        event: Event = torch.cuda.current_stream(self.torch).record_event()
        return event

    @contextlib.contextmanager
    def side_stream(self, number: int = 0) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            self.bind_thread()
        if number not in self._copies:
            self._copies[number] = torch.cuda.Stream(self.torch)
        try:
            with torch.cuda.stream(self._copies[number]):
                yield
        finally:
            self._copies[number].synchronize()

    def in_background(self, work: Callable[[], torch.Tensor]) -> torch.futures.Future[torch.Tensor]:
        self._reductions.wait_stream(torch.cuda.current_stream(self.torch))
        with torch.cuda.stream(self._reductions):
            future: torch.futures.Future[torch.Tensor] = torch.futures.Future(devices=[self.torch])
            future.set_result(work())  # Whoever takes the result waits for this stream.
        return future

    def describe(self) -> dict[str, str]:
        nccl: Any = torch.cuda.nccl.version() if torch.distributed.is_nccl_available() else ["none"]
        return {
            "GPU": self.name,
            "driver": _DRIVER.read_text().strip() if os.access(_DRIVER, os.R_OK) else "",
            "NCCL": ".".join(map(str, nccl)),
            "cuDNN": str(torch.backends.cudnn.version()),
        }

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.torch)

    def check(self) -> None:
        """Use it once, so that a broken GPU shows before training starts."""
        try:
            self.bind_thread()
            torch.ones(8, device=self.torch).sum().item()
        except RuntimeError as error:
            raise BadNode(f"{self.torch} on {os.uname().nodename} does not work: {error}") from None

    @functools.cached_property
    def _reductions(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.torch, priority=-1)


def count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def is_started() -> bool:
    """Return whether the process has used CUDA at all."""
    return bool(torch.cuda.is_initialized())


def current() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def identity() -> str:
    """Return the current GPU's id. It is the same in all processes, whichever GPUs each can see."""
    try:
        return str(torch.cuda.get_device_properties(current()).uuid)
    except RuntimeError as error:
        raise BadNode(f"CUDA does not start on {os.uname().nodename}: {error}") from None


def missing(needed: int, *, promised: bool) -> Exception:
    """Return the error for a node with too few GPUs. `promised` says that the job has asked for them."""
    found = f"{needed} ranks on {os.uname().nodename} need a GPU each, but torch {torch.__version__} sees {count()}."
    if not torch.backends.cuda.is_built():
        return InputError(f"{found}\nThis torch was built without CUDA. Install another, or ask for no GPUs.")
    return BadNode(found) if promised else InputError(f"{found}\nStart fewer ranks.")


def in_use() -> set[int]:
    """Return the GPUs on which this process has had a tensor."""
    indexes = range(torch.cuda.device_count() if is_started() else 0)
    return {index for index in indexes if torch.cuda.max_memory_reserved(index)}


def wait_for_all_streams() -> None:
    """Wait for the script's side streams too. A copy or a hash is ordered only after the stream that it runs on."""
    for index in in_use():
        torch.cuda.synchronize(index)


def generator(index: int) -> torch.Generator:
    torch.cuda.init()
    return torch.cuda.default_generators[index]


def has_hidden_dropout(module: torch.nn.Module) -> bool:
    """Return whether cuDNN keeps this RNN's dropout state to itself. It seeds that whenever the generator is set."""
    if not isinstance(module, torch.nn.RNNBase) or not module.dropout or module.num_layers == 1:
        return False
    return any(parameter.is_cuda and torch.backends.cudnn.enabled for parameter in module.parameters())
