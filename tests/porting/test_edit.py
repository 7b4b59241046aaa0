"""The edit is valid Python that means the same, and a recorded loop is found again in a changed file."""

import subprocess
import textwrap
import types

import pytest

from resumer.errors import InputError
from resumer.ported import enumerate as lazy_enumerate
from resumer.porting import edit, named, source

HEADS = [
    "for i, x in enumerate(x for x in rows if x):",
    "for x in(x for x in rows):",
    "for x in 1, 2,:",
    "for x in *rows, 3:",
    'for x in"é".join("ab"):',
    "for x in[1,2]if rows else[]:",
    "for i, x in list(enumerate(rows, start=4)):",
    "for i, (j, x) in enumerate(enumerate(\n    rows), 7):",
    "for i, x in enumerate(*[rows]):",
    "while(len(seen) < 2 or\n  not rows):",
    "while[]==seen:",
    "while (x := len(seen)) < 3:",
    "while x := 3 - len(seen):",
]


def read(folder, text, name="train.py"):
    (folder / name).write_bytes(textwrap.dedent(text).encode())
    return source.read.__wrapped__(str(folder / name))


def outcome(text, calls):
    """Run it with a `resumer.ported` that holds nothing."""
    ported = types.SimpleNamespace(
        steps=lambda iterable: calls.append(1) or iterable,
        steps_while=lambda condition: calls.append(1) or iter(lambda: bool(condition()), False),
        enumerate=lazy_enumerate,
    )
    names = {"__import__": lambda _: types.SimpleNamespace(ported=ported)}
    exec(text, names)
    return names["run"]()


@pytest.mark.parametrize("head", HEADS)
def test_an_edited_loop_gives_what_it_gave_on_the_same_lines(tmp_path, head):
    loop = textwrap.indent(f"{head}\n    seen.append((i, x))\nelse:\n    seen.append('else')", "    ")
    text = f"def run():\n    rows, seen, i, x = [5, 0, 6], [], None, None\n{loop}\n    return seen\n"
    file = read(tmp_path, text)
    edited = edit.edited(file, {file.statements[0]: "steps"})
    calls = []
    assert outcome(edited, calls) == outcome(text, []) != ["else"]
    assert len(calls) == 1 and edited.count("\n") == text.count("\n")


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_the_diff_can_be_applied(tmp_path, ending):
    (tmp_path / "train.py").write_bytes(
        "import torch\nfor a in one:\n    step()".replace("\n", ending).encode()
    )
    file = source.read.__wrapped__(str(tmp_path / "train.py"))
    diff = edit.diff("train.py", file, {file.statements[0]: "batches"})
    subprocess.run(["git", "apply", "-p0"], input=diff.encode(), cwd=tmp_path, check=True)
    assert f".ported.batches(one):{ending}".encode() in (tmp_path / "train.py").read_bytes()


BEFORE = "class T:\n  def fit(s):\n    for a in hooks: pass\n    for e in range(n): pass\n"
UPGRADES = {
    "lines were added": ("import os\n\n" + BEFORE, 6),
    "its head has changed": (BEFORE.replace("range(n)", "range(0, n)"), 4),
    "a loop was added before it": (BEFORE.replace("(s):\n", "(s):\n    while wait: pass\n"), 5),
    "the loops have changed places": (
        "class T:\n  def fit(s):\n    for e in range(n): 0\n    for a in hooks: 0",
        3,
    ),
    "both have happened": (
        BEFORE.replace("(s):\n", "(s):\n    while wait: pass\n").replace("(n)", "(m)"),
        None,
    ),
    "its function has gone": (BEFORE.replace("fit", "train"), None),
}


@pytest.mark.parametrize("case", UPGRADES)
def test_a_loop_is_found_again_by_its_function_or_not_at_all(tmp_path, case):
    loop = source.Project(tmp_path, tmp_path, tmp_path).describe(read(tmp_path, BEFORE).statements[1])
    text, line = UPGRADES[case]
    found = read(tmp_path, text).find(loop)
    assert (found and found.node.lineno) == line


def test_a_file_has_one_name_in_the_project_in_its_copy_and_in_any_environment(tmp_path):
    project = source.Project(tmp_path / "jobs", tmp_path, tmp_path / "jobs/runs/a/code")
    for path in (tmp_path / "src/engine.py", project.copy / "src/engine.py"):
        assert project.name_of(str(path)) == ("../src/engine.py", False)
    for path in (f"{tmp_path}/.venv/lib/site-packages/tool/loop.py", "/usr/lib/dist-packages/tool/loop.py"):
        assert project.name_of(path) == ("tool/loop.py", True)


def test_named_loops_get_their_roles_and_may_be_in_a_library(tmp_path):
    (tmp_path / "train.py").write_text("for fold in folds:\n  for epoch in range(3):\n    one()\n")
    library = source.read(textwrap.__file__).statements[0].node.lineno
    project = source.Project(tmp_path, tmp_path, tmp_path)
    found = named.find(["train.py:1", "train.py:2", f"textwrap.py:{library}"], project)
    assert [loop.role for loop in found.all] == ["epochs", "epochs", "steps"]
    with pytest.raises(InputError, match="no such file"):
        named.find(["absent/train.py:1"], project)
