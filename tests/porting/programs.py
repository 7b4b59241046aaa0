"""Write a small program for `port: true`, and compare its files with those that plain Python leaves."""

import shutil
import subprocess
import sys
import textwrap

from tests.support.project import contents

START = """\
import io, os, signal, sys, torch
torch.manual_seed(0)

def once(number, name="mark", wait=False):
    if "RANK" in os.environ and not os.path.exists(mark := f"../{name}-{os.environ['RANK']}"):
        io.FileIO(mark, "w").close()
        signal.raise_signal(number)
        while wait:
            signal.pause()

def network():
    model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
    return model, torch.optim.Adam(model.parameters(), 0.1)

def step(model, optimizer):
    loss = model(torch.randn(4, 4)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss

def finish(model):
    open("result", "w").write(str(model[1].weight.tolist()))
"""


def write(project, text, **keys):
    (project.folder / "train.py").write_text(START + textwrap.dedent(text))
    return project.job(**{"script": "train.py", "port": True, "procs_per_node": 1, "retries": 0, **keys})


def own_files(folder):
    return {name: data for name, (_, data) in contents(folder).items() if not name.startswith("runs")}


def plain_files(project, *command):
    """Return what the project's folder would hold after a run with plain Python."""
    folder = shutil.copytree(project.folder, project.folder.parent / "plain/project")
    env = {"PYTHONPATH": project.env.get("PYTHONPATH", ""), "PYTHONDONTWRITEBYTECODE": "1"}
    subprocess.run([sys.executable, *(command or ["train.py"])], cwd=folder, env=env, check=True)
    return own_files(folder)


def assert_ends_as_plain(project, reasons, *command):
    expected = plain_files(project, *command)
    project.submit()
    status = project.status()
    assert (project.reasons(), status["exact"], status["warnings"]) == (reasons, True, []), project.story()
    assert own_files(project.folder) == expected
