"""Linux's Landlock, by which an ordinary process gives up the right to write outside some folders."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from collections.abc import Iterable

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # The same on every architecture that torch has.
_ASK_VERSION = _PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38
_CHANGES = 0b11_1111_1111_0010
"""Writing to a file, and making, removing and moving any kind of entry."""
_TRUNCATE = 1 << 14


def available() -> bool:
    """Version 1, before Linux 5.19, forbids every rename between folders, which a checkpoint's commit needs."""
    return sys.platform == "linux" and _version() >= 2


def allow_writes_only_in(folders: Iterable[str]) -> None:
    """Forbid all other writes to the calling thread, and to the threads and processes that it starts."""
    rights = _CHANGES | (_TRUNCATE if _version() >= 3 else 0)
    rules = _checked(_call(_CREATE_RULESET, struct.pack("Q", rights), 8, 0))
    for folder in filter(os.path.isdir, folders):
        descriptor = os.open(folder, os.O_PATH)
        _checked(_call(_ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0))
        os.close(descriptor)
    ctypes.CDLL(None).prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _checked(_call(_RESTRICT_SELF, rules, 0))
    os.close(rules)


def _version() -> int:
    return _call(_CREATE_RULESET, 0, 0, _ASK_VERSION)


def _call(*arguments: int | bytes) -> int:
    words = (ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments)
    return int(ctypes.CDLL(None, use_errno=True).syscall(*words))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result
