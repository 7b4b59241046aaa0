"""Attempts of a run in forked processes, with the view and the journal but no torch."""

import os
import traceback

from resumer.files import calls, history, rollback
from resumer.files.view import View
from resumer.rundir.layout import RunDir


def new_run(path):
    run = RunDir(path)
    run.create(path.name)
    return run


class Attempt:
    """What a rank does with its view. A checkpoint is just a mark."""

    def __init__(self, run, folder, rank=0, ignored=()):
        self.run, self.folder, self.saves = run, folder, 0
        self.view = View(run, folder.number, rank, ignored)
        self.view.install()

    def roll_back(self, mark=history.BEGINNING):
        with calls.below():
            outcome = rollback.roll_back(self.run, self.folder, self.view.past, mark)
        self.view.journal.take_over(self.view.past.entries)
        self.view.end_set_up()
        return outcome

    def resume(self, mark=history.BEGINNING):
        outcome = self.roll_back(mark)
        self.view.train()
        return outcome

    def save(self):
        self.saves += 1
        self.view.mark(self.saves)
        return self.folder.number, self.saves

    def prune(self, marks):
        with calls.below():
            self.view.journal.prune(marks)


def start(run, workdir, script, folder=None, **options):
    """Run `script(attempt)` in a child, which ends with no flush, as if it were killed. Return its id."""
    folder = folder or run.new_attempt()
    child = os.fork()
    if child:
        return child
    try:
        os.chdir(workdir)
        script(Attempt(run, folder, **options))
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def attempt(run, workdir, script, **options):
    assert os.waitpid(start(run, workdir, script, **options), 0)[1] == 0
