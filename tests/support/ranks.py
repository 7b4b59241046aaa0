"""Real ranks on gloo, forked from a process that has already imported torch: a tenth of torchrun's cost."""

import atexit
import contextlib
import functools
import gc
import io
import json
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import re
import runpy
import signal
import socket
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

SCRIPTS = Path(__file__).parent.parent / "scripts"
STOPPED = 75

_context = multiprocessing.get_context("forkserver")


@functools.cache
def _server(*modules):
    server = multiprocessing.forkserver.ForkServer()
    server.set_forkserver_preload([f"tests.support.{name}" for name in modules])
    return server


def _server_for(text):
    """A package that changes torch as it is imported gets a fork server of its own. A small one forks faster."""
    own = [f"with_{each}" for each in ("deepspeed", "trl") if f"import {each}" in text][:1]
    is_large = own or re.search("lightning|transformers|accelerate", text)
    return _server(*own, "with_frameworks" if is_large else "preload")


@dataclass
class Result:
    codes: list
    logs: list

    @property
    def log(self):
        return "\n".join(self.logs)

    def __repr__(self):
        return f"{self.codes}\n{self.log[-6000:]}"


def _rank(script, args, env, log):
    os.setsid()
    os.environ.clear()
    os.environ.update(env)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    for stream in (sys.stdout, sys.stderr):  # Whole lines, since a loader's workers write to this log too
        stream.reconfigure(line_buffering=True, write_through=False)
    multiprocessing.set_start_method("fork", force=True)
    sys.argv = [script, *args]
    sys.path.insert(0, os.path.dirname(script))
    os.chdir(os.path.dirname(log))
    if "COVERAGE_FILE" in env:
        import coverage

        coverage.Coverage(data_suffix=True, auto_data=True, include="*/resumer/device/*").start()
    code = 0
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as leaving:
        code = leaving.code or 0
    except BaseException as error:
        sys.last_value, code = error, 1
        sys.excepthook(type(error), error, error.__traceback__)
    # What the interpreter does at exit, and multiprocessing leaves out.
    if code != 1:
        threading._shutdown()
    if site := sys.modules.get("sitecustomize"):
        atexit.unregister(site.spare_torchs_modules)
    atexit._run_exitfuncs()
    for each in gc.get_objects():
        if type(each) is io.TextIOWrapper and not each.closed:
            each.flush()
    sys.stdout.flush()
    os._exit(code)


def launch(script, count=3, *, case=None, args=(), env=None, timeout=240):
    """Like torchrun, it ends all ranks soon after one has failed."""
    with socket.socket() as holder, tempfile.TemporaryDirectory() as folder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        shared = {
            **os.environ,
            **{
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(holder.getsockname()[1]),
                "GLOO_SOCKET_IFNAME": "lo",
            },
            **{"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), "TORCHELASTIC_RUN_ID": "test"},
            **{"GROUP_RANK": "0", "CASE": json.dumps(case or {}), **(env or {})},
        }
        logs = [Path(folder, f"{rank}.log") for rank in range(count)]
        processes = [
            _context.Process(
                target=_rank,
                args=(
                    str(SCRIPTS / script),
                    args,
                    {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)},
                    str(log),
                ),
            )
            for rank, log in enumerate(logs)
        ]
        server = _server_for((SCRIPTS / script).read_text())
        multiprocessing.forkserver.connect_to_new_process = server.connect_to_new_process
        for process in processes:
            process.start()
        deadline, failed = time.monotonic() + timeout, False
        while (living := [p for p in processes if p.exitcode is None]) and time.monotonic() < deadline:
            multiprocessing.connection.wait([p.sentinel for p in living], 0.1)
            if not failed and any(p.exitcode not in (None, 0, STOPPED) for p in processes):
                deadline, failed = time.monotonic() + 3, True
        for process in processes:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
        result = Result(
            [p.exitcode for p in processes], [log.read_text() if log.exists() else "" for log in logs]
        )
        assert failed or not living, f"the ranks hung: {result}"
        return result


def until_done(script, count=3, *, case, most=20, **how):
    """Start the ranks again after each stop or kill. `count` may be a list, with one size per attempt."""
    results = []
    for attempt in range(most):
        size = count[min(attempt, len(count) - 1)] if isinstance(count, list) else count
        results.append(result := launch(script, size, case=case, **how))
        if not any(result.codes):
            return results
        assert set(result.codes) == {STOPPED} or -signal.SIGKILL in result.codes, result
    raise AssertionError(f"not done after {most} attempts: {results[-1]}")
