"""What `torch.cuda` offers: devices, streams, events and generators."""

import contextlib
import os
import threading
import types

import torch

contexts, allocated, pinned = set(), set(), {}
counts = {"waits": 0, "largest allocation": 0}
_thread = threading.local()  # As in CUDA, each thread has a current device, and it starts as 0.
_streams, _defaults = [], {}


def visible():
    if os.environ.get("MOCK_CUDA_MISSING_ON") == os.uname().nodename:
        return []
    everything = ",".join(map(str, range(int(os.environ["MOCK_CUDA"]))))
    return [each for each in os.environ.get("CUDA_VISIBLE_DEVICES", everything).split(",") if each]


def current():
    return getattr(_thread, "index", 0)


def index_of(device):
    index = device if isinstance(device, int) or device is None else torch.device(device).index
    return current() if index is None else index


def set_device(device):
    if index_of(device) >= len(visible()):
        raise RuntimeError("CUDA error: invalid device ordinal")
    _thread.index = index_of(device)
    contexts.add(_thread.index)


class Stream:
    """A copy to the host that does not block is delivered only when it is waited for."""

    def __init__(self, device=None, priority=0):
        self.device, self.pending, self.delivered = torch.device("cuda", index_of(device)), [], 0
        _streams.append(self)

    def deliver(self, count=None):
        while self.pending and (count is None or self.delivered < count):
            self.delivered += 1
            self.pending.pop(0)()

    def synchronize(self):
        counts["waits"] += threading.current_thread() is threading.main_thread()
        self.deliver()

    def record_event(self, event=None):
        (event := event or Event()).record(self)
        return event

    def wait_stream(self, other):
        pass


class Event:
    def __init__(self, **_):
        self.stream, self.count = None, 0

    def record(self, stream=None):
        self.stream = stream or current_stream()
        self.count = self.stream.delivered + len(self.stream.pending)

    def query(self):
        return not self.stream or self.stream.delivered >= self.count

    def synchronize(self):
        if not self.query():
            counts["waits"] += 1
            self.stream.deliver(self.count)


def default_stream(device=None):
    index = index_of(device)
    return _defaults.get(index) or _defaults.setdefault(index, Stream(index))


def current_stream(device=None):
    return vars(_thread).get(index_of(device)) or default_stream(device)


@contextlib.contextmanager
def stream(chosen):
    """As in torch, leaving it sets the earlier device again, which makes a context there."""
    index, device = chosen.device.index, current()
    before, vars(_thread)[index] = vars(_thread).get(index), chosen
    set_device(index)
    try:
        yield
    finally:
        vars(_thread)[index] = before
        set_device(device)


def synchronize(device=None):
    for each in _streams:
        if each.device.index == index_of(device):
            each.synchronize()


class Generator(torch.Generator):
    """As in cuDNN, an RNN's dropout has a state of its own, which is seeded anew after the generator was set."""

    device, rnn_state = torch.device("cuda"), None

    def set_state(self, state):
        self.rnn_state = None
        return super().set_state(state)

    def manual_seed(self, seed):
        self.rnn_state = None
        return super().manual_seed(seed)


def _register(address, size, flags):
    if "MOCK_CUDA_CANNOT_PIN" in os.environ:
        return 2
    pinned[address] = size
    return 0


def _properties(device=None):
    if "MOCK_CUDA_NO_DRIVER" in os.environ:
        raise RuntimeError("CUDA unknown error")
    return types.SimpleNamespace(uuid=visible()[index_of(device)], major=9, minor=0, name="mock")


class _OnDevice(contextlib.nullcontext):
    pass


def install():
    cuda = torch.cuda
    cuda.default_generators = tuple(Generator() for _ in range(8))
    cuda._lazy_init = cuda.init = cuda.empty_cache = lambda: None
    cuda.is_available, cuda.device_count = lambda: bool(visible()), lambda: len(visible())
    cuda.is_initialized = lambda: bool(contexts)
    cuda.current_device, cuda.set_device, cuda.device = current, set_device, _OnDevice
    cuda.random.current_device = current
    cuda.get_device_name = lambda *_: os.environ.get("MOCK_CUDA_NAME", "mock")
    cuda.get_device_properties, cuda.get_device_capability = _properties, lambda *_: (7, 0)
    cuda.max_memory_reserved = lambda index: int(index in allocated)
    cuda.Stream, cuda.Event, cuda.stream, cuda.synchronize = Stream, Event, stream, synchronize
    cuda.current_stream, cuda.default_stream = current_stream, default_stream
    cuda.is_current_stream_capturing, cuda.is_bf16_supported = lambda: False, lambda *_, **__: True
    cuda.manual_seed_all = lambda seed: [each.manual_seed(seed) for each in cuda.default_generators]
    cuda.get_rng_state_all = lambda: [each.get_state() for each in cuda.default_generators]
    cuda.set_rng_state_all = lambda states: list(map(Generator.set_state, cuda.default_generators, states))
    cuda.cudart = lambda: types.SimpleNamespace(cudaHostRegister=_register, cudaHostUnregister=pinned.pop)
    cuda.nccl.version = lambda: (2, 30, int(os.environ.get("MOCK_NCCL", 0)))
    torch.backends.cuda.is_built = lambda: True
