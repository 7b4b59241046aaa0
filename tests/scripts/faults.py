"""What a test script does to itself. A fault happens once per run, in the iteration that completes its step."""

import atexit
import io
import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import psutil
import torch


class Faults:
    def __init__(self, case):
        source = "".join(path.read_text() for path in Path(__file__).parent.glob("*.py"))
        mistyped = case.keys() - set(re.findall(r'(?:option|get|due)\(\s*"(\w+)"', source))
        assert not mistyped, f"no script has the switches {mistyped}"
        self.option = case.get
        self.turn_off(case.get("off"))
        if case.get("threads"):
            torch.set_num_threads(case["threads"])
        if case.get("read_error") and os.environ["RANK"] == "1":
            os.preadv = lambda *_: os.read(os.open("/proc/self/mem", os.O_RDONLY), 1)  # a real EIO
        if path := case.get("hold_at_start"):
            with open(f"{path}-{os.environ['RANK']}", "w") as file:
                file.write(str(os.getpid()))
            while not os.path.exists(f"{path}-over"):
                time.sleep(0.02)

    def turn_off(self, mechanism):
        """To show that the tests can fail."""
        from resumer.cpython import wrapping
        from resumer.patches import loader_workers
        from resumer.snapshot import entries
        from resumer.training.base import replicas
        from resumer.training.data import indexed
        from resumer.training.state import adapters, gradients, process_random

        if mechanism == "random_state":
            process_random.ProcessRandom.restore = lambda self, saved: self.give_own_stream(
                saved.manifest.step
            )
        elif mechanism == "worker_seeds":
            indexed._worker_generators = dict
        elif mechanism == "gradients":
            gradients.Gradients.restore = lambda *_: None
        elif mechanism == "scheduler":  # Its adapter and the walk would each bring it back alone.
            adapters.Scheduler.restore = lambda *_: None
            entries.write = lambda *_: ([], [])
        elif mechanism == "enumerate":
            wrapping.set_count = lambda *_: True
        elif mechanism == "worker_protection":
            loader_workers.install = lambda *_: lambda: None
        elif mechanism == "extra_seed":
            loader_workers.take_back_extra_seeds = lambda *_: lambda: None
        elif mechanism == "tree":  # each process adds up its own shares, left to right
            from resumer.training import tree_sum

            tree_sum.spans = lambda ranks: [(ranks[0], 1)]
            tree_sum.Tree.push = lambda self, first, count, value: self.nodes.append(
                (first, count, self.add(self.nodes.pop()[2], value) if self.nodes else value)
            )
        elif mechanism == "second_restore":
            replicas.digests = lambda *_: {}

    def started(self, run):
        self.run = run
        if self.option("own_handler"):
            signal.signal(signal.SIGUSR1, lambda *_: print("the script's own handler ran"))
        if writing := self.option("writing"):
            self.disturb_writing(writing)

    def once(self, name):
        mark = self.run.dir / f"done-{name}-{self.run.rank}"
        first = not mark.exists()
        io.FileIO(mark, "w").close()  # Unlike `open`, this is not taken back.
        return first

    def due(self, kind):
        step, ranks = self.run.step + 1, self.option("ranks", range(self.run.world_size))
        return step in self.option(kind, []) and self.run.rank in ranks and self.once(f"{kind}-{step}")

    def before(self, run):
        if run.step + 1 in self.option("hold", []):
            self.hold(run.step + 1)
        time.sleep(self.option("pace", 0))

    def after(self, run):
        if self.due("save"):
            run.save(wait=self.option("wait", True))
        if self.due("late"):
            time.sleep(self.option("late_seconds"))
        if self.due("stop"):
            name = self.option("signal", "SIGUSR2")
            if self.option("children"):  # From outside, as Slurm would: workers do obey their own rank.
                pids = [str(child.pid) for child in psutil.Process().children(recursive=True)]
                subprocess.run(["bash", "-c", 'kill "$@"', "kill", f"-{name}", *pids], check=False)
            os.kill(os.getpid(), signal.Signals[name])
        if self.due("kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.due("freeze"):
            os.kill(os.getpid(), signal.SIGSTOP)
        if self.due("sleep"):
            time.sleep(3600)
        if self.due("raise_and_block"):
            atexit.register(time.sleep, 3600)
            raise ValueError("the planted fault")
        on_node = self.option("on_node") in (None, os.uname().nodename)
        if (
            run.step + 1 == self.option("always_raise")
            and run.rank in self.option("ranks", [run.rank])
            and on_node
        ):
            raise ValueError(f"the planted fault {os.environ.get('MY_TOKEN', '')}")

    def hold(self, step):
        """Wait in this iteration until a stop reaches this rank, or the test lets it go on."""
        folder = self.run.dir
        (draft := folder / f".holding-{self.run.rank}").write_text(json.dumps(os.getpid()))
        draft.rename(folder / f"holding-{step}-{self.run.rank}")
        while not self.run._loop.checkpointer.stop.raised and not (folder / f"release-{step}").exists():
            time.sleep(0.02)

    def disturb_writing(self, how):
        from resumer.checkpoint.format import rankfile

        write = rankfile.write

        def disturbed(path, metadata, *rest):
            step = int(metadata["step"])
            if self.run.rank != how.get("rank", 1) or step not in how.get("steps", [step]):
                return write(path, metadata, *rest)
            if how["kind"] == "full":
                raise OSError(28, os.strerror(28))
            if how["kind"] == "late":  # as on NFS: synced, but not yet to be seen
                import threading

                result = write(hidden := path.with_suffix(".hidden"), metadata, *rest)
                threading.Timer(how["seconds"], os.rename, [hidden, path]).start()
                return result
            if how["kind"] == "slow":
                (self.run.dir / "saving").touch()
                time.sleep(how["seconds"])
            result = write(path, metadata, *rest)
            if how["kind"] == "signal":
                os.kill(os.getpid(), signal.SIGTERM)
            if how["kind"] == "kill" and self.once("killed-writing"):
                os.truncate(path, path.stat().st_size // 2)
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        rankfile.write = disturbed
