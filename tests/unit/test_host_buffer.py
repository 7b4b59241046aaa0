"""The memory that checkpoints are copied into."""

import os
from pathlib import Path

from resumer.checkpoint.format import tensors


def is_mapped(address):
    spans = (line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines())
    return any(int(start, 16) <= address < int(end, 16) for start, end in spans)


def test_a_forked_loader_worker_gets_no_copy_of_it():
    buffer = tensors.host_buffer(64 * 1024**2)
    child = os.fork()
    if child == 0:
        os._exit(is_mapped(buffer.data_ptr()))
    assert (is_mapped(buffer.data_ptr()), os.waitpid(child, 0)[1]) == (True, 0)
