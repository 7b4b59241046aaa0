"""The peers' processes import the main module again, so the checkpoint benchmark cannot be that."""

import runpy

if __name__ == "__main__":
    runpy.run_module("storage", run_name="__main__")
