import collections
import contextlib
import errno
import fcntl
import json
import os
import random
import struct
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import resumer
from resumer.checkpoint import check
from resumer.checkpoint.format import manifest, rankfile, tensors
from resumer.checkpoint.format.manifest import DiskFolder
from resumer.checkpoint.format.rankfile import BLOCK
from resumer.checkpoint.interop.importers import adopt
from resumer.device import fingerprint
from resumer.errors import Damaged, Refused
from resumer.rundir.layout import RunDir


def store(folder, ranks=3, **objects):
    (run := RunDir(folder)).create("run")
    assert adopt(run, objects, ranks, False, 1) == []
    return run.checkpoints / "step-000000000"


def same(a, b):
    if type(a) is not type(b):
        return False
    if isinstance(a, torch.Tensor):
        raw = [
            each.detach().to_dense().resolve_conj().contiguous().view(-1).view(torch.uint8) for each in (a, b)
        ]
        return (a.dtype, a.shape, a.requires_grad) == (b.dtype, b.shape, b.requires_grad) and torch.equal(
            *raw
        )
    if isinstance(a, np.ndarray):
        return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    return repr(a) == repr(b) if not isinstance(a, (set, frozenset)) else a == b


VALUES = [
    *(None, True, 2**80, -0.0, float("nan"), float("-inf"), "é\ud800", b"\0", 1j, range(3), Path("a b")),
    *((1, [2.5]), {1: {(2, 3): None}}, {"tensor": "x"}, {1, 2}, frozenset("a"), collections.Counter({2: 1})),
    *(collections.OrderedDict(a=1), collections.defaultdict(list, a=[1]), collections.deque([1], 5)),
    *(np.float32(0.1), np.arange(6).reshape(2, 3).T, np.array(["ab"]), np.empty((0, 2)), np.array(1.5)),
    *(
        torch.Size([1]),
        torch.bfloat16,
        torch.device("cpu"),
        torch.tensor(1.5),
        torch.empty(0, 3),
        torch.ones(3, dtype=torch.bool),
    ),
    *(
        torch.randn(3, dtype=torch.complex128).conj(),
        torch.arange(10.0)[::3],
        torch.ones(1).expand(4),
        torch.eye(3).to_sparse(),
    ),
    *(torch.nn.Parameter(torch.randn(2)), torch.randn(2, 3).bfloat16().T, torch.randn(3 * BLOCK // 4 + 5)),
]


def test_every_value_comes_back_with_its_type(tmp_path):
    loaded = resumer.load(store(tmp_path, values=VALUES))["values"]
    assert [value for value, back in zip(VALUES, loaded, strict=True) if not same(value, back)] == []


def test_generators_ties_and_memory_order_come_back(tmp_path):
    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    generators = [random.Random(1), np.random.RandomState(1), np.random.Generator(np.random.Philox(1))]
    state = resumer.load(
        store(tmp_path, a=image, b=[image], generators=generators, torchs=torch.Generator().manual_seed(3))
    )
    assert torch.equal(state["a"], image) and state["a"].stride() == image.stride()
    assert state["a"].data_ptr() == state["b"][0].data_ptr()
    assert [each.random() for each in state["generators"]] == [each.random() for each in generators]
    assert state["torchs"].initial_seed() == 3


def test_rank_files_are_safetensors(tmp_path):
    model = {
        "odd": torch.ones(3, dtype=torch.uint8),
        "wide": torch.randn(4, 4).double(),
        "big": torch.randn(3 * BLOCK // 4),
    }
    files = [
        safetensors.torch.load_file(path) for path in sorted(store(tmp_path, model=model).glob("rank-*"))
    ]
    assert torch.equal(files[0]["model/wide"], model["wide"])
    assert torch.equal(torch.cat([file["model/big"] for file in files]), model["big"])


@given(sizes=st.lists(st.integers(0, 9 * BLOCK), max_size=12), ranks=st.integers(1, 40))
def test_the_split_covers_every_byte_once_and_is_even(sizes, ranks):
    shares = collections.Counter()
    for name, parts in rankfile.split(dict(enumerate(sizes)), ranks).items():
        edges = [0, *(stop for _, _, stop in parts)]
        assert [start for _, start, _ in parts] == edges[:-1] and edges[-1] == sizes[name]
        shares.update({rank: stop - start for rank, start, stop in parts})
    assert all(0 <= rank < ranks and share <= sum(sizes) / ranks + BLOCK for rank, share in shares.items())


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return store(tmp_path_factory.mktemp("small"), model={"w": torch.arange(20.0)}, note="x")


@given(st.data())
def test_any_damage_to_any_file_is_found(small, data):
    path = data.draw(st.sampled_from(sorted(small.iterdir())))
    whole = path.read_bytes()
    at = data.draw(st.integers(0, len(whole) - 2))
    new = data.draw(st.binary(min_size=1, max_size=4))
    damaged = data.draw(
        st.sampled_from([whole[:at], whole[:at] + new + whole[at + len(new) :], whole + b"x"])
    )
    path.write_bytes(damaged)
    try:
        with contextlib.suppress(Damaged):
            check.check_bytes(DiskFolder(small), manifest.read(small).files)
            assert damaged == whole or json.loads(damaged) == json.loads(whole)
    finally:
        path.write_bytes(whole)


@pytest.mark.parametrize("most", [2**30, 7], ids=["whole reads", "short reads"])
def test_thousands_of_small_tensors_are_read_together(tmp_path, monkeypatch, most):
    folder = store(tmp_path, ranks=1, model={str(n): torch.arange(n, n + 3) for n in range(2500)})
    calls, preadv = [], os.preadv

    def read(descriptor, views, offset):
        calls.append(offset)
        return min(most, preadv(descriptor, views, offset))

    monkeypatch.setattr(os, "preadv", read)
    check.check_bytes(DiskFolder(folder), manifest.read(folder).files)
    assert (len(calls) == 3) == (most > 7)
    loaded = resumer.load(folder)["model"]
    assert all(loaded[str(n)].tolist() == [n, n + 1, n + 2] for n in range(2500))


@pytest.mark.parametrize("shape", [(3,), (1024, 1025)])
def test_a_spent_gradient_comes_back_as_zeros_that_can_be_added_to(shape):
    parameter = torch.nn.Parameter(torch.ones(shape, dtype=torch.bfloat16))
    parameter.grad = zeros = tensors.zeros_like(parameter)
    assert same(zeros, torch.zeros_like(parameter)) and not zeros._is_view()
    (3 * parameter).sum().backward()
    assert parameter.grad is zeros and same(zeros, torch.full_like(parameter, 3))


JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=3) | st.floats(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
)


@given(key=st.sampled_from([*manifest.Manifest.__annotations__]), value=JSON)
def test_a_manifest_with_a_good_checksum_and_any_content_is_read_or_refused(
    small, tmp_path_factory, key, value
):
    body = json.loads((small / manifest.NAME).read_text())
    del body["checksum"]
    ((folder := tmp_path_factory.mktemp("manifest")) / manifest.NAME).write_text(
        manifest.seal({**body, key: value})
    )
    with contextlib.suppress(Damaged, Refused):
        assert sorted(entry.rank for entry in manifest.read(folder).files) == [0, 1, 2]


def forge(folder, index, name="rank-00000.safetensors"):
    """A checkpoint whose checksums all hold."""
    packed = index if isinstance(index, bytes) else zlib.compress(json.dumps(index).encode())
    entry = rankfile.Entry(".index", "U8", [len(packed)], len(packed), [memoryview(packed)])
    size, checksum = rankfile.write(folder / "rank-00000.safetensors", {}, [entry], lambda: None)
    manifest.write(
        folder, manifest.Manifest(1, "id", 0, 1, 0.0, [manifest.FileEntry(name, 0, size, checksum)])
    )
    return folder


EMPTY = {"trees": {}, "tensors": {}}
HUGE = {"trees": {"x": {"tensor": "x"}}, "tensors": {"x": ["uint8", [2**40], True, False, [[0, 2**40]]]}}


@pytest.mark.parametrize(
    ("index", "name"),
    [
        ({"own": EMPTY, "shared": HUGE}, "rank-00000.safetensors"),
        ({"own": EMPTY, "shared": {**EMPTY, "trees": {"x": {"eval": "1"}}}}, "rank-00000.safetensors"),
        ({"own": EMPTY, "shared": {**EMPTY, "trees": {"x": {"dtype": "load"}}}}, "rank-00000.safetensors"),
        (zlib.compress(b" " * 200_000_000), "rank-00000.safetensors"),
        ({"own": EMPTY, "shared": EMPTY}, "../../etc/passwd"),
    ],
    ids=["huge tensor", "unknown kind", "function for a dtype", "inflating index", "path out"],
)
def test_a_forged_checkpoint_runs_nothing_and_allocates_little(tmp_path, index, name):
    forge(tmp_path, index, name)
    tracemalloc.start()
    with pytest.raises(Damaged):
        resumer.load(tmp_path)
    assert tracemalloc.get_traced_memory()[1] < 40e6
    tracemalloc.stop()


def test_a_header_that_claims_to_be_huge_is_not_read(small, tmp_path):
    entry = manifest.read(small).files[0]
    (tmp_path / entry.name).write_bytes(struct.pack("<Q", 2**60).ljust(entry.size, b"x"))
    with pytest.raises(Damaged, match="header"):
        rankfile.RankFile(DiskFolder(tmp_path), entry)


def test_device_fingerprints_notice_what_sums_of_rows_and_columns_would_not():
    weights = torch.randn(64, 2050)
    rectangle = weights.clone().view(torch.int32).view(-1)
    rectangle[[0, 2, 2048, 2050]] += torch.tensor([1, -1, -1, 1], dtype=torch.int32)
    signs = weights.clone()
    signs[0, [1, 3]] *= -1
    others = [-weights, weights.flip(0), weights.flip(1), weights.nextafter(weights + 1), rectangle, signs]
    unaligned = torch.cat([torch.zeros(1), weights.view(-1)])[1:]
    found = fingerprint.of_each(
        {n: tensors.as_bytes(each) for n, each in enumerate([weights, unaligned, *others])}
    )
    assert found[0] == found[1] and len(set(found.values())) == 1 + len(others)


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOSPC])
def test_a_refused_direct_write_goes_through_the_cache_and_a_full_disk_is_an_error(
    tmp_path, monkeypatch, code
):
    pwrite, weights = os.pwrite, torch.randn(5 * BLOCK // 4)

    def picky(descriptor, data, offset):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT or (code == errno.ENOSPC and offset == 0):
            raise OSError(code, os.strerror(code))
        return pwrite(descriptor, data[:1_000_000], offset)

    monkeypatch.setattr(os, "pwrite", picky)
    with pytest.raises(OSError, match="No space") if code == errno.ENOSPC else contextlib.nullcontext():
        assert torch.equal(resumer.load(store(tmp_path, 1, weights=weights))["weights"], weights)
