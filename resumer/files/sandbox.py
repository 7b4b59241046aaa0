"""Have the kernel keep a trial's process, and its children, from changing the user's files.

With Linux's Landlock an ordinary process gives up the right to write outside some folders. Landlock does not cover a
file's mode, owner, times and extended attributes, so a seccomp filter does.
"""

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
# For each machine: its audit code, and its numbers for chmod, chown, utime, setxattr, removexattr and their kin.
_CALLS = {
    "x86_64": (0xC000003E, (90, 91, 92, 93, 94, 132, 188, 189, 190, 197, 198, 199, 235, 260, 261, 268, 280)),
    "aarch64": (0xC00000B7, (5, 6, 7, 14, 15, 16, 52, 53, 54, 55, 88)),
}
_CALLS_OF_ALL_MACHINES = (452, 463, 466)
_LOAD = 0x20
_JUMP_IF_EQUAL = 0x15
_RETURN = 0x06
_ALLOW = 0x7FFF0000
_SUCCEED = 0x00050000
_PR_SET_SECCOMP = 22
_FILTER = 2


def has_landlock() -> bool:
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


def ignore_changes_of_attributes() -> None:
    """Have such changes do nothing in the calling thread, and in the threads and processes that it starts.

    A filter cannot read paths, so it covers the trial's own files too. The calls succeed.
    """
    if os.uname().sysname != "Linux" or os.uname().machine not in _CALLS:
        return
    machine, calls = _CALLS[os.uname().machine]
    program = [(_LOAD, 0, 0, 4), (_JUMP_IF_EQUAL, 1, 0, machine), (_RETURN, 0, 0, _ALLOW), (_LOAD, 0, 0, 0)]
    for number in (*calls, *_CALLS_OF_ALL_MACHINES):
        program += [(_JUMP_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _SUCCEED)]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    libc.prctl(_PR_SET_SECCOMP, _FILTER, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)
