"""Spare a local job's fork server its import of torch, in tests that do not look at its processes.

`python -m warm_torch SOCKET` imports torch once. A fork server that starts then hands its descriptors, variables and
arguments to a child of that process, and stays only to be seen and killed in its place.
"""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys

ENV_SOCKET = "TEST_WARM_TORCH"
READ_AT_IMPORT = {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
AGENT = "resumer.supervisor.agent"


def hand_over():
    """It returns only if this process has to do the work itself."""
    if ENV_SOCKET not in os.environ or not READ_AT_IMPORT.items() <= os.environ.items():
        return
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as peer:
        peer.connect(os.environ[ENV_SOCKET])
        facts = [dict(os.environ), os.getcwd(), sys.path, sys.orig_argv]
        socket.send_fds(peer, [json.dumps(facts).encode()], [0, 1, 2])
        peer.recv(1)
    os._exit(1)


def serve(path):
    """It returns in each child. It ends with its stdin."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(path)
    listener.listen()
    print(flush=True)
    for name in ("resumer.supervisor.bound_torchrun", "torch._dynamo", "resumer.training.start"):
        importlib.import_module(name)
    importlib.import_module("tests.support.first_use").make()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while 0 not in select.select([0, listener], [], [])[0]:
        peer = listener.accept()[0]
        if os.fork() == 0:
            listener.close()
            return peer
        peer.close()
    os._exit(0)


def become_fork_server(peer):
    from resumer.supervisor import torchrun

    text, descriptors, _, _ = socket.recv_fds(peer, 2**18, 3)
    env, folder, path, sys.orig_argv = json.loads(text)
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update({name: value for name, value in env.items() if name != ENV_SOCKET})
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    torchrun._prepare()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if os.fork() == 0:
        peer.recv(1)
        os.killpg(0, signal.SIGKILL)
    peer.close()
    gc.set_threshold(1_000_000)  # For the script's imports. The fork has undone what sitecustomize had set.
    sys.path[:] = [folder, *path]
    sys.argv = sys.orig_argv[sys.orig_argv.index(AGENT) :]
    runpy.run_module(AGENT, run_name="__main__")


if __name__ == "__main__":
    become_fork_server(serve(sys.argv[1]))
