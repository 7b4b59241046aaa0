"""A restore's bytes reach every rank, and cross between nodes once per node."""

import pytest
import torch

from resumer.training.coordination.group import Spread
from tests.support.threads import on_ranks


@pytest.mark.parametrize("hosts", ["aabb", "abc", "aaab", "abab"])
def test_from_any_rank(hosts):
    def work(group):
        group.host = hosts[group.rank]
        spread = Spread(group, "test")
        got = [spread.send(torch.tensor([group.rank]), source).item() for source in range(group.size)]
        return got, spread._between is not None

    results = on_ranks(work, len(hosts))
    assert [got for got, _ in results] == [list(range(len(hosts)))] * len(hosts)
    assert sum(between for _, between in results) == len(set(hosts))
