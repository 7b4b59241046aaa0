"""Ranks as threads of the test's own process, on real gloo."""

from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

from resumer.training.coordination.group import Group


def on_ranks(work, count=3):
    """Each rank's result of `work(group)`."""
    store = dist.HashStore()

    def rank(number):
        group = Group.__new__(Group)
        vars(group).update(device=torch.device("cpu"), nodes=1, host="here")
        group.connect(store, number, count, patience=30)
        result = work(group)
        group.maximum([0])
        return result

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(rank, range(count)))
