"""`port: true`: a script that never imports resumer gets all that a ported one has."""

import shutil
import subprocess
import sys

from tests.support import ranks
from tests.support.ranks import SCRIPTS
from tests.support.slurm import ONE_NODE, finish, preempt


def unedited(project, **keys):
    shutil.copy(SCRIPTS / "unedited.py", project.folder)
    return project.job(script="unedited.py", port=True, retries=0, **keys)


def undisturbed(project, folder, count, **env):
    """The edited copy, by itself."""
    folder.mkdir()
    text = (project.run.code / "unedited.py").read_text()
    (folder / "train.py").write_text(f"import os; os.chdir({str(folder)!r})\n{text}")
    assert not any(ranks.launch(folder / "train.py", count, env=env).codes)
    return (folder / "result").read_text()


def test_it_keeps_its_numbers_though_it_loads_its_own_checkpoint_on_a_restart(project, tmp_path):
    unedited(project, procs_per_node=1, env={"STOPS": "0.3 1.5 2.1"}).submit()
    assert project.reasons() == ["preempted"] * 3 + ["completed"]
    assert project.status()["exact"] is True
    assert (project.folder / "unedited.py").read_bytes() == (SCRIPTS / "unedited.py").read_bytes()
    assert "changed since" not in project.submit().stdout
    alone = {
        "RANK": "0",
        "WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    subprocess.run([sys.executable, SCRIPTS / "unedited.py"], cwd=tmp_path, env=alone, check=True)
    assert (project.folder / "result").read_text() == (tmp_path / "result").read_text()


def test_an_unedited_script_is_preempted_on_slurm(lab, tmp_path):
    (lab.folder / "hold").touch()
    unedited(lab, env={"ROWS": "1200"}, **ONE_NODE).submit()
    lab.wait_for(lambda: (lab.folder / "paused-1-0-0").exists(), "the second epoch")
    preempt(lab)
    lab.wait_for(lambda: lab.run.attempt(1).record().ended, "the stop")
    (lab.folder / "hold").unlink()
    finish(lab)
    assert (lab.reasons(), lab.status()["exact"]) == (["preempted", "completed"], True)
    assert (lab.folder / "result").read_text() == undisturbed(lab, tmp_path / "calm", 3, ROWS="1200")


def test_an_ambiguous_script_is_refused_before_anything_is_made(project):
    (project.folder / "two.py").write_text(
        "import os\nfor a in b:\n    opt.step()\nfor c in d:\n    opt.step()\n"
    )
    said = project.job(script="two.py", port=True).submit(status=2).stderr
    assert "two.py:2  for a in b:" in said and "two.py:4" in said
    assert not (project.folder / "runs").exists()
    assert "`port: true`" in project.job(script="two.py").submit("--dry-run").stderr
