"""The faults. Each is counted only if it found its target."""

import contextlib
import os
import signal
import subprocess
import time

import psutil
from campaign.victim import LAB, files_in_memory

from resumer.checkpoint import check

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM)

# Each kind with its weight.
LOCAL_FAULTS = {
    "stop signal to a rank": 3,
    "stop signal to a supervisor": 2,
    "stop signal to every process": 3,
    "kill of a rank": 3,
    "kill of an agent": 2,
    "kill of a fork server": 1,
    "kill of a supervisor": 2,
    "frozen rank": 1,
    "damaged checkpoint": 3,
}
MEMORY_FAULTS = {"damaged memory": 3, "kill during a save to memory": 2}
LAB_FAULTS = {
    **LOCAL_FAULTS,
    "preemption": 6,
    "operator's requeue": 3,
    "crash of n1": 1,
    "crash of n2": 1,
    "crash of n3": 1,
    "controller restart": 3,
}
_ENDS_NOTHING = ("damaged checkpoint", "damaged memory", "controller restart")


class Injector:
    def __init__(self, victim, chance, kinds):
        self.victim, self.chance, self.kinds = victim, chance, kinds

    def strike(self, most):
        """One to three faults within a moment, during start-up or training. Then wait for the restart."""
        victim, chance, done = self.victim, self.chance, []
        victim.wait_for(lambda: victim.processes("fork server") or not victim.active(), "an attempt")
        if in_start_up := chance.random() < 0.5:
            time.sleep(chance.uniform(0, 1) ** 2 * 3)  # A warm start is over within a second.
        else:
            victim.wait_for(lambda: victim.training() or not victim.active(), "training")
            time.sleep(chance.uniform(0, 1.2))
        attempt = victim.attempt()
        for _ in range(min(most, chance.randint(1, 3))):
            (kind,) = chance.choices(list(self.kinds), list(self.kinds.values()))
            # Before the loop a freeze is found only after a minute, which would take up the whole campaign.
            if not (kind == "frozen rank" and in_start_up) and victim.active() and self.inject(kind):
                done.append(kind)
            time.sleep(chance.uniform(0, 0.15))
        if set(done) - set(_ENDS_NOTHING):
            victim.wait_for(
                lambda: victim.attempt() > attempt or not victim.active(), f"a restart after {done}"
            )
        return done

    def inject(self, kind):
        if kind.startswith("stop signal"):
            role = None if kind.endswith("every process") else kind.split()[-1]
            return self.send(self.chance.choice(STOP_SIGNALS), role)
        if kind.startswith("crash"):
            return self.crash(kind.split()[-1])
        if kind.startswith("kill of"):
            return self.send(signal.SIGKILL, kind.split(" ", 3)[-1])
        if kind == "frozen rank":
            return self.send(signal.SIGSTOP, "rank")
        return getattr(self, kind.replace("'s", "").replace(" ", "_"))()

    def send(self, number, role):
        found = self.victim.processes(role)
        if role is None and self.victim.lab:  # as Slurm does: the steps, but not the batch script and srun
            found = [
                p
                for each in ("supervisor", "fork server", "agent", "rank", "worker")
                for p in self.victim.processes(each)
            ]
        sent = False
        for process in found if role is None else self.chance.sample(found, min(1, len(found))):
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
                sent = True
        return sent

    def damaged_checkpoint(self):
        """The newest, and only while a good one is left: with none, the right answer is a refusal."""
        found = check.candidates(self.victim.run.checkpoints)
        if len(found) < 2 or any((each.path / "damaged").exists() for each in found[:2]):
            return False
        with contextlib.suppress(FileNotFoundError):
            path = self.chance.choice(sorted(found[0].path.iterdir()))
            (found[0].path / "damaged").touch()
            how, size = self.chance.choice(["flip", "cut", "delete"]), path.stat().st_size
            if how == "flip":
                data = bytearray(path.read_bytes())
                data[self.chance.randrange(size - 1)] ^= 0x80
                path.write_bytes(data)
            else:
                os.truncate(path, self.chance.randrange(size - 1)) if how == "cut" else path.unlink()
            return True
        return False

    def damaged_memory(self):
        """One file that one node holds."""
        links = [link for each in self.victim.processes("supervisor") for link in files_in_memory(each)]
        with (
            contextlib.suppress(OSError, IndexError, ValueError),
            self.chance.choice(links).open("r+b") as file,
        ):
            byte = os.pread(
                file.fileno(), 1, place := self.chance.randrange(os.fstat(file.fileno()).st_size - 1)
            )
            return bool(os.pwrite(file.fileno(), bytes([byte[0] ^ 0x80]), place))
        return False

    def kill_during_a_save_to_memory(self):
        """Only then does a rank that trains have a file of the tier open."""
        ranks = self.victim.processes("rank") if self.victim.training() else []
        deadline = time.monotonic() + 2
        with contextlib.suppress(psutil.Error, IndexError):
            rank = self.chance.choice(ranks)
            while time.monotonic() < deadline:
                if files_in_memory(rank):
                    rank.kill()
                    return True
                time.sleep(0.001)
        return False

    def _lab(self, *words, **how):
        return subprocess.run([LAB, *words], capture_output=True, **how).returncode == 0

    def preemption(self):
        return self._lab(
            "run", "sbatch", "-p", "high", "-N3", "--exclusive", "-o", "/dev/null", "--wrap", "true"
        )

    def operator_requeue(self):
        return self._lab("run", "scontrol", "requeue", self.victim.run.submission().job_id)

    def crash(self, node):
        self._lab("crash", node, check=True)
        time.sleep(self.chance.uniform(1, 30))
        return self._lab("boot", node, check=True)

    def controller_restart(self):
        env = {**os.environ, "DOWN_SECONDS": str(self.chance.randint(0, 10))}
        return self._lab("restart-controller", env=env, check=True)
