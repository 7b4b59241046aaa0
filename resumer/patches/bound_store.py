"""Have torch's store listen on one address. By itself it listens on all, and it has no authentication."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from resumer.ipc import network


def serve(address: str, port: int) -> Any:
    """Start a store's server. While the result is held, a rendezvous on this port in this process uses its server."""
    listener = network.bound_socket(address, port)
    listener.listen()
    return dist.TCPStore(  # type: ignore[attr-defined]
        address,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
