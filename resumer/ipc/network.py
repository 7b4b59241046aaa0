"""Which of a node's interfaces the job uses. Its listeners are bound to that one."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import resource
import socket
import struct
from collections.abc import Mapping
from dataclasses import dataclass

from resumer.errors import InputError

GLOO = "GLOO_SOCKET_IFNAME"
NCCL = "NCCL_SOCKET_IFNAME"
_GET_ADDRESS = 0x8915  # SIOCGIFADDR
_VIRTUAL = ("docker", "virbr", "veth", "br-")


@dataclass(frozen=True)
class Interface:
    address: str
    names: str | None = None
    """For gloo. None if gloo finds the address by itself, from the host's name."""


def of_this_node(env: Mapping[str, str]) -> Interface:
    return choose(env, _addresses(), _address_of_host(), _default_route())


def choose(
    env: Mapping[str, str], addresses: Mapping[str, str], of_host: str | None, default_route: str | None
) -> Interface:
    """Choose the interface. `addresses` has each one's IPv4 address, and `of_host` is what the host's name gives."""
    for_gloo = env.get(GLOO, "")
    exact = for_gloo.split(",")
    if set(exact) <= addresses.keys():
        return Interface(addresses[exact[0]], for_gloo)
    reachable_by_name = of_host is not None and not ipaddress.ip_address(of_host).is_loopback
    names = matching(for_gloo or env.get(NCCL, ""), list(addresses))
    if for_gloo and not names:
        if of_host and set(exact) <= {name for _, name in socket.if_nameindex()}:  # It has only IPv6.
            return Interface(of_host, for_gloo)
        raise InputError(
            f"no network interface matches {for_gloo!r}. Set network_interface to one of: {', '.join(addresses)}."
        )
    if not names and of_host and reachable_by_name:
        return Interface(of_host)

    def preference(name: str) -> tuple[bool, ...]:
        loopback = ipaddress.ip_address(addresses[name]).is_loopback
        return loopback, addresses[name] != of_host, name != default_route, name.startswith(_VIRTUAL)

    best = min(names or addresses, key=preference)
    return Interface(addresses[best], best)


def matching(pattern: str, names: list[str]) -> list[str]:
    """Return the names that match, as NCCL reads a list of prefixes: `^` excludes them, and `=` makes them whole."""
    words = tuple(filter(None, pattern.lstrip("^=").split(",")))
    if "=" in pattern[:2]:
        hits = [name for name in names if name in words]
    else:
        hits = [name for name in names if name.startswith(words)]
    if pattern.startswith("^"):
        return [name for name in names if name not in hits]
    return hits


def bound_socket(address: str, port: int) -> socket.socket:
    """Reserve a port: while this is bound, the kernel gives it to no other job.

    A like socket can still listen there.
    """
    made = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    made.bind((address, port))
    return made


def allow_many_sockets() -> None:
    """Raise the limit on open files, usually 1,024. Each gloo group takes a socket for every peer."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _addresses() -> dict[str, str]:
    found = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # It has no address.
                answer = fcntl.ioctl(probe, _GET_ADDRESS, struct.pack("256s", name.encode()))
                found[name] = socket.inet_ntoa(answer[20:24])
    return found


def _address_of_host() -> str | None:
    for family in (socket.AF_INET, socket.AF_INET6):
        with contextlib.suppress(OSError):
            return str(socket.getaddrinfo(socket.gethostname(), None, family)[0][4][0])
    return None


def _default_route() -> str | None:
    with contextlib.suppress(OSError), open("/proc/net/route") as table:
        for row in map(str.split, table):
            if row[1] == "00000000":
                return row[0]
    return None
