import time

import pytest

from resumer.checkpoint.directory_store import DirectoryStore
from resumer.checkpoint.format.manifest import FORMAT, Manifest
from resumer.checkpoint.format.trees import State
from resumer.checkpoint.writer import Part
from resumer.cli.main import main
from resumer.job.load import load, load_recorded
from resumer.job.render import render
from resumer.mirror.sender import Sender
from resumer.rundir import code_snapshot
from resumer.rundir.layout import RunDir


class Site:
    """A project whose mirror is a folder. Its checkpoints are empty, and are told apart by a label."""

    def __init__(self, folder):
        self.folder = folder
        self.project = folder / "project"
        self.mirror = folder / "mirror"

    def submit(self, files=None, modes=None):
        job_file = f"script: train.py\nmirror: {self.mirror}\ncheckpoint: {{keep: 1, keep_every: 10}}"
        for name, text in {"job.yaml": job_file, "train.py": "", **(files or {})}.items():
            (self.project / name).parent.mkdir(parents=True, exist_ok=True)
            (self.project / name).write_text(text)
        for name, mode in (modes or {}).items():
            (self.project / name).chmod(mode)
        job = load(self.project / "job.yaml").job
        run = RunDir(job.run_dir)
        run.create("job")
        run.job_file.write_text(render(job))
        code_snapshot.take(job, run, [])
        return run

    def save(self, run, *steps, label=0):
        """Save and send each step, and return whether the last was sent."""
        store = DirectoryStore(run, run.new_attempt().number)
        store.fence()
        for step in steps:
            draft = store.begin(step, step)
            entries = Part(State(), {}, {0: State()}, 1).write(draft, step, None, False, lambda: None)
            values = {"label": label}
            draft.commit(
                Manifest(FORMAT, run.identity().id, step, 1, time.time(), entries, values=values, keep=1)
            )
            is_sent = Sender(load_recorded(run.job_file), run).send()
        return is_sent

    def pull(self, name, *options):
        assert main(["pull", str(self.mirror), str(self.folder / name), *map(str, options)]) == 0
        return RunDir(self.folder / name)


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)
