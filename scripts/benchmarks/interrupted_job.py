"""A loader-bound job with a validation, which sends itself the signals of plan.json.

Its argument says what it does for its own safety: `nothing`, a checkpoint each `epoch`, or all that is `tuned`.
With one of the last two it restarts itself by a fork, so that no contender pays for importing torch.
"""

import io
import json
import os
import shutil
import signal
import sys
import time
import warnings
from pathlib import Path

import torch
import torch._dynamo  # The first optimizer would import it.
import torch.distributed.checkpoint as dcp
from torchdata.stateful_dataloader import StatefulDataLoader

WAY = sys.argv[1]
EPOCHS, TRAINING, VALIDATION, PLAN = json.loads(Path("plan.json").read_text())
SAVE_SECONDS = 1.0
warnings.simplefilter("ignore")


class Photos(torch.utils.data.Dataset):
    def __init__(self, batches):
        self.batches = batches

    def __len__(self):
        return 32 * self.batches

    def __getitem__(self, index):
        return torch.rand(12, 256, 256).mean((0, 1))


def tick(epoch, batch):
    """Unlike with `open`, resumer takes none of this back."""
    number = epoch * (TRAINING + VALIDATION) + batch
    with io.FileIO("steps-0", "a") as file:
        file.write(f"{os.getpid()} {number} {time.time()}\n".encode())
    if str(number) in PLAN and not os.path.exists(f"sent-{number}"):
        io.FileIO(f"sent-{number}", "w").close()
        os.kill(os.getpid(), PLAN[str(number)])


class Tuned:
    """Saves in the background every second, and at once on a signal."""

    def __init__(self, state):
        self.state, self.saving, self.saved_at, self.must_stop = state, None, time.monotonic(), False
        signal.signal(signal.SIGUSR1, lambda *_: setattr(self, "must_stop", True))

    def after_batch(self):
        if self.must_stop or time.monotonic() - self.saved_at > SAVE_SECONDS:
            self.wait()
            self.saving = dcp.async_save(
                {"all": serialized(self.state())}, checkpoint_id=f"saved-{time.time()}"
            )
            self.saved_at = time.monotonic()
        if self.must_stop:
            self.wait()
            os._exit(1)

    def wait(self):
        if self.saving:
            self.saving.result()
            for old in sorted(Path().glob("saved-*"))[:-2]:
                shutil.rmtree(old)

    @staticmethod
    def load():
        done = sorted(Path().glob("saved-*/.metadata"))
        if not done:
            return None
        stored = dcp.FileSystemReader(done[-1].parent).read_metadata().state_dict_metadata["all"]
        state = {"all": torch.empty(stored.size, dtype=torch.uint8)}
        dcp.load(state, checkpoint_id=done[-1].parent)
        return torch.load(io.BytesIO(state["all"].numpy().tobytes()), weights_only=False)


def serialized(state):
    """A loader's state has other keys at other times, which `dcp.load` cannot follow."""
    torch.save(state, buffer := io.BytesIO())
    return torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)


def main():
    model = torch.nn.Linear(256, 256)
    optimizer = torch.optim.Adam(model.parameters())
    kind = StatefulDataLoader if WAY == "tuned" else torch.utils.data.DataLoader
    loader = kind(Photos(TRAINING), 32, shuffle=True, num_workers=2)
    validation = torch.utils.data.DataLoader(Photos(VALIDATION), 32, num_workers=2)
    first = done = 0

    def state():
        own = loader.state_dict() if WAY == "tuned" else None
        return model.state_dict(), optimizer.state_dict(), own, first, done

    tuned = Tuned(state) if WAY == "tuned" else None
    saved = Tuned.load() if tuned else os.path.exists("last.pt") and torch.load("last.pt")
    if saved:
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        first, done = saved[3:]
        if tuned and 0 < done < TRAINING:
            loader.load_state_dict(saved[2])
    for epoch in range(first, EPOCHS):
        for x in loader if done < TRAINING or not tuned else ():
            tick(epoch, done)
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            done += 1
            if tuned:
                tuned.after_batch()
        for number, x in enumerate(validation):
            tick(epoch, TRAINING + number)
            with torch.no_grad():
                model(x)
            if tuned:
                tuned.after_batch()
        first, done = epoch + 1, 0
        if WAY == "epoch":
            torch.save(state(), "last.pt")
    if tuned:
        tuned.wait()


if WAY == "nothing":
    main()
else:
    for _ in range(len(PLAN) + 1):
        child = os.fork()
        if not child:
            os.setpgrp()
            main()
            os._exit(0)
        ended = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        os.killpg(child, signal.SIGKILL)  # Its workers
        os.waitpid(child, 0)
        if not ended.si_status:
            sys.exit(0)
    sys.exit("The job has failed more often than it was interrupted.")
