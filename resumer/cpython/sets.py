"""Give a restored set the hash table that the original had.

The order in which a set is iterated depends on its table's size, and on what was added and removed before. So
`list(pool)` would differ for a set that only had the same members. Python has no interface for the table.
"""

from __future__ import annotations

import array
import collections
import ctypes
import zlib
from typing import Any

_SMALL_SLOTS = 8
_REMOVED = -1
"""The hash in a slot whose member was removed. No object has it."""


class _Set(ctypes.Structure):
    """`PySetObject`. A slot of its table is a member's address, and then its hash."""

    _fields_ = (
        ("head", ctypes.c_byte * object.__basicsize__),
        ("fill", ctypes.c_ssize_t),
        ("used", ctypes.c_ssize_t),
        ("mask", ctypes.c_ssize_t),
        ("table", ctypes.c_void_p),
        ("hash", ctypes.c_ssize_t),
        ("finger", ctypes.c_ssize_t),
        ("small_table", ctypes.c_ssize_t * (2 * _SMALL_SLOTS)),
    )


def _table_of(members: set[Any]) -> array.array[int]:
    """Return a copy of a set's hash table: an address and a hash for each slot."""
    header = _Set.from_address(id(members))
    return array.array("q", ctypes.string_at(header.table, 16 * (header.mask + 1)))


def _hashes_of(members: set[Any]) -> list[int]:
    """Return the members' hashes in the order of iteration, without running any `__hash__`."""
    table = _table_of(members)
    slots = zip(table[::2], table[1::2], strict=True)
    return [hashed for address, hashed in slots if address and hashed != _REMOVED]


def layout(members: set[Any]) -> tuple[Any, ...]:
    """Return the table as bytes, and then the members that it cannot tell apart, as they share a hash.

    The bytes have the slot at which `pop` goes on, the hash in each slot, and whether each slot was ever taken.
    """
    table = _table_of(members)
    finger = _Set.from_address(id(members)).finger
    words = array.array("q", [finger, *table[1::2], *map(bool, table[::2])])
    hashes = _hashes_of(members)
    counts = collections.Counter(hashes)
    colliding = [member for member, hashed in zip(members, hashes, strict=True) if counts[hashed] > 1]
    return zlib.compress(words.tobytes(), 1), *colliding


def arrange(members: set[Any], saved_layout: tuple[Any, ...]) -> None:
    """Move the members to their saved slots. Nothing is done if they have other hashes in this process."""
    packed, *colliding = saved_layout
    finger, *words = array.array("q", zlib.decompress(packed))
    size = len(words) // 2
    taken = {slot: words[slot] for slot in range(size) if words[size + slot]}
    hashes = _hashes_of(members)
    if sorted(hashes) != sorted(hashed for hashed in taken.values() if hashed != _REMOVED):
        return
    places = {member: place for place, member in enumerate(colliding)}
    by_hash = collections.defaultdict(list)
    for member, hashed in zip(members, hashes, strict=True):
        by_hash[hashed].append(member)
    for alike in by_hash.values():
        if len(alike) > 1:
            alike.sort(key=lambda member: places.get(member, 0))
    emptied = {0}
    emptied.remove(0)
    placeholder = _table_of(emptied)[0]
    table = array.array("q", bytes(16 * size))
    for slot, hashed in taken.items():
        table[2 * slot] = placeholder if hashed == _REMOVED else id(by_hash[hashed].pop(0))
        table[2 * slot + 1] = hashed
    _replace_table(_Set.from_address(id(members)), table, len(taken), finger)


def _replace_table(header: _Set, table: array.array[int], fill: int, finger: int) -> None:
    """Put this hash table in place of a set's own, and free the old one."""
    allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("PyMem_Malloc", ctypes.pythonapi))
    size = len(table) // 2
    old = header.table
    small = ctypes.addressof(header.small_table)
    new = small if size == _SMALL_SLOTS else allocate(16 * size)
    if not new:
        raise MemoryError
    ctypes.memmove(new, table.tobytes(), 16 * size)
    header.table = new
    header.mask = size - 1
    header.fill = fill
    header.finger = finger
    if old != small:
        ctypes.pythonapi.PyMem_Free(ctypes.c_void_p(old))
