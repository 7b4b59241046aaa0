"""For the fork server of the ranks that use TRL."""

import importlib
import os

os.environ["OMP_NUM_THREADS"] = "1"
for name in ("sft", "dpo", "grpo"):
    importlib.import_module(f"trl.trainer.{name}_trainer")
