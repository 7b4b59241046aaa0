"""These tests run on real GPUs, or with MOCK_CUDA set on the fixture in tests/support/site/mock_cuda."""

import pytest

from tests.gpu.machine import GPUS, MOCK


def pytest_configure(config):
    config.addinivalue_line("markers", "mock: looks into the fixture, or needs it to plant a fault")


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.cold)


def pytest_runtest_setup(item):
    if not GPUS:
        pytest.fail("there is no GPU. `scripts/gpu-check --mock` runs these tests without one.")
    if item.get_closest_marker("mock") and not MOCK:
        pytest.skip("only the fixture can show this")
