"""Imported once by the fork server that test ranks come from."""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import torch._dynamo  # noqa: F401 (the first optimizer imports it)

import resumer.training.run  # noqa: F401
