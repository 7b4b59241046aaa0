"""Every process-wide patch can be undone, and checks the private names that it needs."""

import json
import multiprocessing.process
import os
import signal
import sys
import threading

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import dataloader

from resumer.errors import Refused
from resumer.ipc.status_page import RankStatus
from resumer.patches import base, collectives, ddp, determinism, loader_workers, optimizer_steps, unsupervised
from resumer.patches.stop_signals import StopFlag

PATCHES = {
    "ddp": (
        lambda: ddp.install(ddp.Wrappers(), fix=True, search=False),
        lambda: DistributedDataParallel.__init__,
    ),
    "determinism": (
        determinism.Kernels(print, warn_only=False).install,
        torch.are_deterministic_algorithms_enabled,
    ),
    "attention": (determinism.install_strict_attention, lambda: torch.nn.attention._sdpa_kernel),
    "flash attention": (
        lambda: determinism.intercept_flash_attention(print),
        lambda: torch.autograd._engine_run_backward,
    ),
    "loader_workers": (loader_workers.install, lambda: multiprocessing.process.BaseProcess.start),
    "optimizer_steps": (
        lambda: optimizer_steps.install(print),
        lambda: len(sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks),
    ),
    "plain_errors": (unsupervised.print_errors_plainly, lambda: sys.excepthook),
    "worker_seeds": (
        lambda: loader_workers.take_back_extra_seeds(loader_workers.SeedDraws(always=True)),
        lambda: dataloader._BaseDataLoaderIter.__init__,
    ),
}


@pytest.mark.parametrize(("install", "look"), PATCHES.values(), ids=PATCHES)
def test_a_patch_is_undone(install, look):
    before, undo = look(), install()
    patched = look()
    undo()
    assert patched != before == look()


def test_the_stop_handler_is_undone(monkeypatch):
    monkeypatch.setattr("threading.main_thread", threading.current_thread)
    handlers = {}
    monkeypatch.setattr(signal, "signal", handlers.__setitem__)
    monkeypatch.setattr(signal, "getsignal", lambda number: handlers.get(number, signal.SIG_IGN))
    undo = (flag := StopFlag(RankStatus(), pytest.fail)).install()
    handlers[signal.SIGTERM](signal.SIGTERM, None)
    undo()
    assert flag.raised and set(handlers.values()) == {signal.SIG_IGN}


@pytest.mark.parametrize(
    ("patch", "owner", "name"),
    [
        ("ddp", DistributedDataParallel, "_ddp_init_helper"),
        ("worker_seeds", dataloader, "_BaseDataLoaderIter"),
    ],
)
def test_a_torch_that_has_moved_a_private_name_is_refused(monkeypatch, patch, owner, name):
    monkeypatch.delattr(owner, name)
    with pytest.raises(Refused, match=f"{name}, which is missing with torch"):
        PATCHES[patch][0]()


@pytest.mark.parametrize(
    ("function", "arguments", "fits"),
    [
        (lambda first, second: 0, "first, second", True),
        (lambda first, second, added=0, *, option=0: 0, "first, second", True),
        (lambda first, renamed: 0, "first, second", True),
        (lambda *args, **options: 0, "first, args", True),
        (lambda first, second, third: 0, "first, ...", True),
        (lambda first: 0, "first, second", False),
        (lambda first, second, added: 0, "first, second", False),
        (lambda first, second, *, added: 0, "first, second", False),
        (lambda second, first: 0, "first, second", False),
        (lambda first, added=0, second=0: 0, "first, second", False),
        (lambda added, first: 0, "first, ...", False),
        (torch.distributed.Reducer._set_mixed_precision_param_dtype, "self, dtype", True),
        (torch.distributed.Reducer._set_mixed_precision_param_dtype, "self", False),
        (torch.distributed.Reducer._rebuild_buckets, "self, more", False),
        (torch.distributed.ProcessGroup.monitored_barrier, "self", True),
    ],
)
def test_a_signature_fits_while_our_call_keeps_its_meaning(function, arguments, fits):
    assert base.accepts(function, arguments) == fits


@pytest.mark.parametrize(
    ("patch", "owner", "name"),
    [
        ("ddp", DistributedDataParallel, "_ddp_init_helper"),
        ("ddp", torch.distributed.Reducer, "_rebuild_buckets"),
        ("attention", torch.library.Library, "_destroy"),
        ("worker_seeds", dataloader._BaseDataLoaderIter, "__init__"),
    ],
)
def test_a_torch_that_has_changed_a_private_signature_is_refused(monkeypatch, patch, owner, name):
    install, look = PATCHES[patch]
    monkeypatch.setattr(owner, name, lambda self, loader, added: None)
    before = look()
    with pytest.raises(Refused, match=rf"{name}\(self.*\), which has other parameters with torch"):
        install()
    assert look() == before


def test_a_parameter_that_torch_adds_with_a_default_is_passed_on(monkeypatch):
    received = []
    iterator_class = dataloader._BaseDataLoaderIter
    monkeypatch.setattr(iterator_class, "__init__", lambda self, loader, added=0: received.append(added))
    undo = PATCHES["worker_seeds"][0]()
    try:
        iterator_class(dataloader.DataLoader([0]), added=1)
    finally:
        undo()
    assert received == [1]


def test_nccls_flight_recorder_says_how_many_collectives_have_started(monkeypatch):
    def status(started):
        return {"last_enqueued_collective": "9", "last_started_collective": started}

    dump = json.dumps({"pg_status": {"0": status("7"), "1": status("-1")}}).encode()
    before = collectives.entered()
    monkeypatch.setattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", lambda *_: dump, raising=False)
    assert collectives.entered() - before == 16


def test_determinism_covers_flash_attention_and_fills_no_memory():
    undo = determinism.Kernels(print, warn_only=False).install()
    try:
        assert os.environ["FLASH_ATTENTION_DETERMINISTIC"] == "1"
        assert not torch.utils.deterministic.fill_uninitialized_memory
    finally:
        undo()
    assert torch.utils.deterministic.fill_uninitialized_memory
