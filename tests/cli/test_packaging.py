"""The installed product, outside the checkout."""

import graphlib
import json
import os
import re
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import grimp
import pytest

from resumer.cli.main import parser
from tests.support.project import ROOT


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.long(from_case=1)
def test_init_then_submit_with_no_slurm(tmp_path, source):
    clone, environment, work = tmp_path / "clone", tmp_path / "venv", tmp_path / "work"
    clone.mkdir()
    for name in ("pyproject.toml", "README.md", ".gitignore", "resumer.pth"):
        shutil.copy(ROOT / name, clone)
    for name in ("resumer", "templates"):
        shutil.copytree(ROOT / name, clone / name, ignore=shutil.ignore_patterns("__pycache__"))
    # The dependencies are borrowed from this environment, and the project itself is not.
    venv.create(environment, symlinks=True)
    next(environment.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(
        site.getsitepackages()[0]
    )
    pip = [str(environment / "bin/python"), "-m", "pip", "--quiet"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, clone], check=True)
    else:
        git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
            subprocess.run([*git, *words], check=True)
    what = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+file://{clone}"
    subprocess.run([*pip, "install", "--no-deps", "--ignore-installed", what], check=True)
    shutil.rmtree(clone)
    work.mkdir()

    def call(*words):
        env = {**os.environ, "PATH": str(environment / "bin"), "PYTHONPATH": ""}
        return subprocess.run(words, cwd=work, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout

    assert Path(call("python", "-c", "import resumer; print(resumer.__file__)")).is_relative_to(environment)
    call("resumer", "init")
    assert "epoch 2: loss" in call("resumer", "submit", "job.yaml")
    assert [(run["name"], run["state"]) for run in json.loads(call("resumer", "status", "--json"))] == [
        ("job", "completed")
    ]


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        (
            "import resumer; resumer.start",
            {"submitit", "rich", "yaml", "lightning", "transformers", "accelerate"},
        ),
        (
            "import resumer.cli.submit, resumer.cli.status, resumer.supervisor.lead",
            {"torch", "numpy", "rich"},
        ),
    ],
)
def test_each_half_loads_only_its_own_dependencies(code, absent):
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True
    )
    assert not absent & set(loaded.split())


def test_completion_offers_commands_and_options():
    script = subprocess.check_output([sys.executable, "-m", "resumer", "completion", "bash"], text=True)
    for words, offer in (("resumer sub", "submit"), ("resumer submit --dr", "--dry-run")):
        asked = f"{script}\nCOMP_WORDS=({words}); COMP_CWORD={words.count(' ')}; _shtab_resumer; echo ${{COMPREPLY[@]}}"
        assert subprocess.check_output(["bash", "-c", asked], text=True).strip() == offer


def test_every_command_and_option_is_in_the_manual_and_every_link_leads_somewhere():
    manual = (ROOT / "docs/commands.md").read_text()
    for name, command in parser()._subparsers._group_actions[0].choices.items():
        (usage,) = re.findall(rf"^\| `resumer {name}\b[^`]*`", manual, re.MULTILINE)
        assert all(
            action.option_strings[-1] in usage for action in command._actions[1:] if action.option_strings
        )
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        links = re.findall(r"\]\(([^)#:]+)[#)]", page.read_text())
        assert [link for link in links if not (page.parent / link).exists()] == []


def test_no_file_imports_itself_by_way_of_others():
    graph = grimp.build_graph("resumer", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(imports) > 100
    graphlib.TopologicalSorter(imports).prepare()  # Its error names the cycle.
