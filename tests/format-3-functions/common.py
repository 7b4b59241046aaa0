import hashlib
import os
import random
import time

import numpy as np
import torch

RANK = int(os.environ["RANK"])


class Noisy(torch.utils.data.Dataset):
    """Each sample draws from all three generators of the process that loads it."""

    def __len__(self):
        return 36

    def __getitem__(self, index):
        return torch.arange(4) * index / 50 + torch.rand(4) + random.random() + np.random.rand()


def network():
    return torch.nn.Sequential(
        torch.nn.Linear(4, 9), torch.nn.ReLU(), torch.nn.Dropout(0.2), torch.nn.Linear(9, 4)
    )


def hold():
    """Leave time for `resumer pause`. This is where the stored run was paused."""
    if os.path.exists("hold"):
        print("holding", flush=True)
        time.sleep(4)


def write_result(tensors, *values):
    digest = hashlib.sha256(repr(values).encode())
    for tensor in tensors:
        digest.update(tensor.detach().numpy().tobytes())
    with open(f"result-{RANK}", "w") as file:
        print(digest.hexdigest(), file=file)
