"""Which interface a job uses, and what the ranks accept from one another."""

import pickle
from pathlib import Path

import pytest
import torch

from resumer.checkpoint.format.manifest import DiskFolder
from resumer.errors import InputError, Refused, ResumerError
from resumer.ipc.network import GLOO, NCCL, Interface, choose
from resumer.training.coordination import wire

ADDRESSES = {
    "lo": "127.0.0.1",
    "docker0": "172.17.0.1",
    "eth0": "10.0.0.5",
    "ib0": "10.1.0.5",
    "ib1": "10.2.0.5",
}


@pytest.mark.parametrize(
    ("env", "of_host", "expected"),
    [
        ({}, "10.0.0.5", Interface("10.0.0.5")),
        ({}, "127.0.1.1", Interface("10.0.0.5", "eth0")),
        ({}, None, Interface("10.0.0.5", "eth0")),
        ({GLOO: "ib"}, "10.0.0.5", Interface("10.1.0.5", "ib0")),
        ({GLOO: "ib1,ib0"}, "10.0.0.5", Interface("10.2.0.5", "ib1,ib0")),
        ({GLOO: "^lo"}, "10.2.0.5", Interface("10.2.0.5", "ib1")),
        ({GLOO: "^lo,eth"}, "127.0.1.1", Interface("10.1.0.5", "ib0")),
        ({NCCL: "=ib1"}, "10.0.0.5", Interface("10.2.0.5", "ib1")),
        ({NCCL: "hsn"}, "10.0.0.5", Interface("10.0.0.5")),
    ],
)
def test_gloo_follows_nccls_spellings(env, of_host, expected):
    assert choose(env, ADDRESSES, of_host, "eth0") == expected


def test_an_interface_that_the_node_lacks_is_named():
    with pytest.raises(InputError, match=r"matches 'hsn'.*eth0, ib0"):
        choose({GLOO: "hsn"}, ADDRESSES, "10.0.0.5", "eth0")


def test_values_cross_the_wire_unchanged():
    value = [{1: (2.5, None), "a": {2**70}}, DiskFolder(Path("/a b"), 3), torch.bfloat16, torch.Size([2])]
    value += [[(rank, DiskFolder(Path("/"), rank)) for rank in range(3000)]]
    assert wire.loads(wire.dumps(value) + b"  ") == value
    for error in (Refused("no"), FileNotFoundError(2, "gone", "/a")):
        found = wire.loads(wire.dumps(error))
        assert (type(found), str(found)) == (type(error), str(error))


@pytest.mark.parametrize("name", ['"os", "system"', '"resumer.rundir.files", "replace"', '"pathlib", "Path"'])
def test_only_resumers_records_are_built(name):
    with pytest.raises(ResumerError, match="no record"):
        wire.loads(f'[{{"object": [{name}, ["true"]]}}, {{}}]'.encode())
    with pytest.raises(ValueError):
        wire.loads(pickle.dumps(1))
