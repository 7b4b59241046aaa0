"""For the fork server of the ranks that use Lightning, Transformers or Accelerate."""

import contextlib
import gc
import importlib

import tests.support.preload  # noqa: F401

for name in (
    "resumer.lightning",
    "transformers.trainer",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
):
    with contextlib.suppress(ImportError):  # A GPU machine may lack one.
        importlib.import_module(name)
importlib.import_module("tests.support.first_use").make()
gc.freeze()
