"""The supervisor of one node. It lasts from attempt to attempt, and so do its fork server and its folder in memory."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import os
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Iterator

from resumer.checkpoint.memory.write_out import Keeper
from resumer.errors import Damaged, InputError
from resumer.ipc import messages, network, processes
from resumer.ipc.processes import SignalQueue
from resumer.ipc.status_page import MEMORY
from resumer.rundir import files
from resumer.rundir.layout import AttemptDir, RunDir
from resumer.rundir.records import Launch
from resumer.schedulers.base import ENV_NODE
from resumer.supervisor import environment
from resumer.supervisor.attach.meeting import pages_prefix
from resumer.supervisor.attach.ranks import AttachedRanks
from resumer.supervisor.launcher import Launcher
from resumer.supervisor.ranks import Ranks
from resumer.supervisor.supervision import Supervision
from resumer.supervisor.torchrun import Torchrun

LEAST_FREE_BYTES = 1024**2


def _read_launch(attempt: AttemptDir, nonce: str) -> Launch | None:
    """Wait for the lead's fresh file. Finding it proves that this node shares the run directory with the lead."""
    deadline = time.monotonic() + files.CACHE_SECONDS
    while True:
        try:
            launch = attempt.launch()
        except (OSError, Damaged):
            launch = None
        if launch and launch.nonce == nonce:
            return launch
        if time.monotonic() > deadline:
            return None
        time.sleep(0.2)


class NodeSupervisor:
    """All that lasts. `stack` takes it down again."""

    def __init__(
        self, index: int, name: str, run: RunDir, launch: Launch, stack: contextlib.ExitStack
    ) -> None:
        self.run = run
        self.index = index
        self.name = name
        self.problem: str | None = None
        launch, _ = self._completed(launch)
        self.scratch = stack.enter_context(_temporary("resumer-"))
        memory = stack.enter_context(folder_in_memory())
        self.python = environment.Interpreter([]) if self.problem else environment.find_python(launch, memory)
        self.warning = self.python.warning or why_not_in_memory()
        self.folder = memory if self.python.sees_memory else self.scratch
        self.torchrun = stack.enter_context(contextlib.closing(Torchrun(self.python.command)))
        own_ranks = range(index * launch.procs_per_node, (index + 1) * launch.procs_per_node)
        self.keeper = Keeper(self.folder, own_ranks) if launch.settings.memory else None

    def _completed(self, launch: Launch) -> tuple[Launch, str]:
        try:
            return environment.complete(launch, self.run, local=ENV_NODE in os.environ)
        except InputError as error:
            self.problem = str(error)
            return launch, "127.0.0.1"

    def supervise(
        self, attempt: AttemptDir, launch: Launch, signals: SignalQueue, orders: messages.MessageReader
    ) -> messages.Next | None:
        """See one attempt through, and return the one that follows on this node, if any."""
        launch, address = self._completed(launch)
        problem = self.problem or self.python.problem
        if self.warning and self.index == 0:
            with contextlib.suppress(OSError), attempt.rank_log(0).open("a") as log:
                print(f"resumer: warning: {self.warning}", file=log)
        with (
            _temporary(pages_prefix(launch, self.name), self.folder) as folder,
            _temporary("scratch-", self.scratch) as scratch,
            network.bound_socket(address, 0) as reserved,
        ):
            port = reserved.getsockname()[1]
            messages.send(
                1, self.index, messages.Hello(self.name, True, address, port, problem, self.warning)
            )
            ranks: Ranks
            if launch.attaches:
                ranks = AttachedRanks(attempt, launch, self.index, self.name, folder)
            else:
                ranks = Launcher(attempt, launch, self.index, self.name, folder, self.torchrun, scratch)
            with contextlib.closing(ranks):
                supervision = Supervision(signals, orders, ranks, self.keeper)
                supervision.run()
        if self.keeper:
            if not supervision.next and not supervision.dismissed:  # The lead has gone.
                self.keeper.begin_writing(attempt)
            self.keeper.wait()
        return supervision.next


def _temporary(prefix: str, parent: str | None = None) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True)


def main(attempt_path: str, nonce: str) -> None:
    signals = SignalQueue(processes.STOP_SIGNALS)
    orders = messages.MessageReader(0)
    network.allow_many_sockets()
    local = os.environ.get(ENV_NODE)
    index = int(local or os.environ["SLURM_PROCID"])
    name = f"local-{index}" if local else os.environ.get("SLURMD_NODENAME", socket.gethostname())
    task: messages.Next | None = messages.Next(attempt_path, nonce)
    node = None
    with contextlib.ExitStack() as stack:
        while task:
            attempt = AttemptDir.at(task.attempt)
            launch = _read_launch(attempt, task.nonce)
            if launch is None:
                messages.send(1, index, messages.Hello(name, shared=False))
                return
            node = node or NodeSupervisor(index, name, attempt.run, launch, stack)
            task = node.supervise(attempt, launch, signals, orders)


def why_not_in_memory() -> str | None:
    """Return a warning if /dev/shm is full. A process that writes to a mapped file there would die of SIGBUS."""
    if os.access(MEMORY, os.W_OK) and shutil.disk_usage(MEMORY).free < LEAST_FREE_BYTES:
        return f"{MEMORY} is full on {os.uname().nodename}, and loader workers need room there. Free some."
    return None


@contextlib.contextmanager
def folder_in_memory() -> Iterator[str]:
    """Make a folder for the ranks' status pages. TMPDIR may be on a shared file system.

    Before and after, it removes those that killed supervisors of this user have left.
    """
    prefix = f"resumer-{os.getuid()}-"
    _remove_abandoned(prefix)
    parent = MEMORY if os.access(MEMORY, os.W_OK) and not why_not_in_memory() else None
    with (
        _temporary(prefix, parent) as folder,
        _locked(folder) if parent else contextlib.nullcontext(),
    ):
        yield folder
    _remove_abandoned(prefix)


def _remove_abandoned(prefix: str) -> None:
    for old in glob.glob(f"{MEMORY}/{prefix}*"):
        with contextlib.suppress(OSError):
            # A new one is not locked at once, but stays empty until it is.
            if os.listdir(old) or time.time() - os.stat(old).st_mtime > 10:
                with _locked(old):
                    shutil.rmtree(old)


@contextlib.contextmanager
def _locked(folder: str) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


if __name__ == "__main__":
    main(*sys.argv[1:])
