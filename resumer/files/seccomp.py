"""Have the kernel pass over every change of a file's mode, owner, times and extended attributes.

A filter cannot read paths, so it covers the trial's own files too. The calls succeed, and do nothing.
"""

from __future__ import annotations

import ctypes
import os
import struct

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
_PR_SET_NO_NEW_PRIVS = 38
_FILTER = 2


def ignore_changes_of_attributes() -> None:
    """Have such calls do nothing in the calling thread, and in the threads and processes that it starts."""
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
