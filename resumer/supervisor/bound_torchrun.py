"""`python -m resumer.supervisor.bound_torchrun OPTION...`: torchrun, with its store on the job's address only."""

from __future__ import annotations

import sys

from torch.distributed import run

from resumer.patches import bound_store


def main(arguments: list[str]) -> None:
    options = run.parse_args(arguments)
    store = bound_store.serve(options.master_addr, options.master_port) if options.node_rank == 0 else None
    run.main(arguments)
    del store


if __name__ == "__main__":
    main(sys.argv[1:])
