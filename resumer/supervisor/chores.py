"""What the lead does for a run's checkpoints beside training: have them evaluated, and mirror them."""

from __future__ import annotations

import threading
import time

from resumer.errors import ResumerError
from resumer.job import layers
from resumer.job.spec import Job
from resumer.log import log
from resumer.mirror.sender import Sender
from resumer.rundir.layout import RunDir
from resumer.schedulers.evaluations import Dispatcher
from resumer.supervisor.uploads import SharedUpload

POLL_SECONDS = 1.0
ASK_SLURM_SECONDS = 30.0


class Chores:
    """Each has a thread of its own, so no attempt and no requeue waits for one."""

    def __init__(self, job: Job, run: RunDir, *, on_slurm: bool) -> None:
        self._dispatcher = Dispatcher(job, run, on_slurm=on_slurm) if job.after_checkpoint.script else None
        self._dispatching = threading.Lock()
        self._ask_every = (
            layers.seconds_between_queries(ASK_SLURM_SECONDS) if on_slurm and self._dispatcher else 0.0
        )
        self._asked = 0.0
        self._has_ended = False
        self.shared_upload = SharedUpload()
        self._sender = Sender(job, run, self.shared_upload.ask) if job.mirror else None
        if self._dispatcher:
            threading.Thread(target=self._keep_dispatching, daemon=True).start()
        if self._sender:
            threading.Thread(target=self._keep_sending, args=(self._sender,), daemon=True).start()

    def finish(self, *, evaluate: bool) -> None:
        """Stop the chores, and do them once more. Call it before the run is recorded as ended or paused."""
        with self._dispatching:
            self._has_ended = True
            if evaluate:
                self._dispatch()
        if self._sender:
            self._sender.send()

    def _keep_dispatching(self) -> None:
        while True:
            with self._dispatching:
                if self._has_ended:
                    return
                self._dispatch()
            time.sleep(POLL_SECONDS)

    def _dispatch(self) -> None:
        asks = time.monotonic() - self._asked >= self._ask_every
        self._asked = time.monotonic() if asks else self._asked
        try:
            if self._dispatcher:
                self._dispatcher.dispatch(look_for_lost=asks)
        except (ResumerError, OSError) as error:
            log.warning(f"evaluations could not be started: {error}")

    def _keep_sending(self, sender: Sender) -> None:
        while not self._has_ended:
            time.sleep(POLL_SECONDS if sender.send() else sender.pause_after_failure())
