"""Every CUDA operator runs the CPU's kernel on the same bytes."""

import contextlib
import ctypes
import os

import torch
from torch.utils._pytree import tree_leaves, tree_map

from mock_cuda import runtime

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_ACROSS_DEVICES = ("aten::copy_", "aten::index", "aten::_index_put_impl_")
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_libraries = []


def _relabelled(tensor, kind, index):
    capsule = torch._C._to_dlpack(tensor)
    (ctypes.c_int32 * 2).from_address(_pointer(capsule, b"dltensor") + 8)[:] = kind, index
    return torch._C._from_dlpack(capsule)


def on_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return _relabelled(value, 1, 0) if isinstance(value, torch.Tensor) and value.is_cuda else value


def _on_gpu(tensor, index):
    if "MOCK_CUDA_BROKEN" in os.environ:
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    runtime.contexts.add(index)
    runtime.allocated.add(index)
    runtime.counts["largest allocation"] = max(runtime.counts["largest allocation"], tensor.nbytes)
    return _relabelled(tensor, 2, index)


@contextlib.contextmanager
def _drawing_from(generator):
    """Not every random operator takes a generator, so the CPU's own stands in for it."""
    before = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        torch.Generator.set_state(generator, torch.get_rng_state())
        torch.set_rng_state(before)


def _kernel(operator, *args, **kwargs):
    name = operator._schema.name
    if operator.is_view or name in ("aten::set_", "aten::_unsafe_view"):
        return operator.redispatch(_CPU, *args, **kwargs)
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    if name not in _ACROSS_DEVICES and len(seen := {t.device for t in tensors if t.is_cuda or t.dim()}) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {seen}")
    index = runtime.index_of(kwargs.get("device") or next(each.device for each in tensors if each.is_cuda))
    if name == "aten::_local_scalar_dense":
        runtime.current_stream(index).synchronize()
    lowered = {id(each): on_host(each) for each in tensors}
    given = {id(lowered[id(each)]): each for each in tensors}
    args, kwargs = tree_map(lambda x: lowered[id(x)] if id(x) in lowered else on_host(x), (args, kwargs))
    draws = torch.Tag.nondeterministic_seeded in operator.tags
    with _drawing_from(torch.cuda.default_generators[index]) if draws else contextlib.nullcontext():
        result = operator(*args, **kwargs)

    def raised(value):
        return given[id(value)] if id(value) in given else _on_gpu(value, index)

    return tree_map(lambda x: raised(x) if isinstance(x, torch.Tensor) else x, result)


def _copy(target, source, non_blocking=False):
    stream = runtime.current_stream((source if source.is_cuda else target).device)
    if source.is_cuda and not target.is_cuda and non_blocking:
        # A side stream runs beside later kernels, so it reads whatever they have left in the source.
        in_order = stream is runtime.default_stream(source.device)
        data, place = on_host(source).clone() if in_order else on_host(source), target.data
        place.fill_(77)
        stream.pending.append(lambda: place.copy_(data))
        return target
    if source.is_cuda != target.is_cuda and not non_blocking:
        stream.synchronize()
    return _kernel(torch.ops.aten.copy_.default, target, source)


def _lstm(inputs, state, weights, *settings, plain=torch._VF.lstm):
    if not inputs.is_cuda:
        return plain(inputs, state, weights, *settings)
    generator = torch.cuda.default_generators[inputs.device.index]
    if generator.rnn_state is None:
        generator.rnn_state = torch.Generator().manual_seed(
            torch.randint(2**62, (), generator=generator).item()
        )
    with _drawing_from(generator.rnn_state):
        results = plain(
            inputs.cpu(), [each.cpu() for each in state], [each.cpu() for each in weights], *settings
        )
    return [each.to(inputs.device) for each in results]


def _clone_storage(storage, plain=torch.UntypedStorage.clone):
    if storage.device.type != "cuda":
        return plain(storage)
    host = torch.empty(storage.nbytes(), dtype=torch.uint8, device="cpu")
    ctypes.memmove(host.data_ptr(), storage.data_ptr(), storage.nbytes())
    return _on_gpu(host, storage.device.index).untyped_storage()


def install():
    torch.autograd.set_multithreading_enabled(False)
    _libraries.extend([torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")])
    _libraries[0].fallback(_kernel, "CUDA")
    _libraries[1].impl("copy_", _copy, "CUDA")
    torch.UntypedStorage.clone, torch._VF.lstm = _clone_storage, _lstm
