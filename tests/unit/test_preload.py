"""Which of a script's leading imports the fork server runs."""

import json
import subprocess
import sys
import types

import pytest

from resumer.supervisor import preload

RUN = """
import json, os, sys
from resumer.supervisor import preload
sys.path.insert(0, sys.argv[1])
os.environ["SLURM_PROCID"] = "0"
count = preload.run(preload.Plan(**json.loads(sys.argv[2])))
os.environ["RANK"] = "5"
preload.tell_rank()
print(count, getattr(getattr(sys.modules.get("package"), "rank_zero_only", None), "rank", None), flush=True)
os._exit(0)
"""
PACKAGES = {
    "harmless": ("import os; os.environ['SOME_SWITCH'] = '1'", "2 None"),
    "a thread": ("import threading, time; threading.Thread(target=time.sleep, args=[99]).start()", "1 None"),
    "its rank": ("import os; IS_FIRST = os.getenv('RANK', '0') == '0'", "1 None"),
    "its task": ("import os; IS_FIRST = os.getenv('SLURM_PROCID', '0') == '0'", "1 None"),
    "all variables": ("import os; OWN = [name for name, _ in os.environ.items() if 'OWN' in name]", "2 None"),
    "whether there is a launcher": ("import os; 'WORLD_SIZE' in os.environ", "1 None"),
    "Lightning's way": (
        "import os\ndef rank_zero_only(): ...\nrank_zero_only.rank = os.environ.get('RANK', 0)",
        "2 5",
    ),
    "a module that the script shadows": ("import colorsys", "1 None"),
    "an error": ("raise ValueError", "1 None"),
}


@pytest.mark.parametrize(("text", "expected"), PACKAGES.values(), ids=PACKAGES)
def test_an_import_that_a_rank_would_notice_is_left_to_the_rank(tmp_path, text, expected):
    (tmp_path / "package.py").write_text(text)
    plan = {
        "imports": [["json", "import json"], ["package", "import package"]],
        "own": ["colorsys"],
        "project": "/none",
    }
    assert (
        subprocess.check_output([sys.executable, "-c", RUN, tmp_path, json.dumps(plan)], text=True).strip()
        == expected
    )


@pytest.mark.parametrize(
    ("text", "is_trial", "expected"),
    [
        ('"""Text."""\nimport lightning as L, os\nfrom torch import nn', False, ["lightning", "os", "torch"]),
        ("import os\nos.environ['A'] = '1'\nimport torch", False, ["os"]),
        ("import numpy\nimport helper\nimport torch", False, ["numpy"]),
        ("import torch\nimport matplotlib", True, ["torch"]),
    ],
)
def test_the_list_ends_at_the_first_code_of_the_script(tmp_path, text, is_trial, expected):
    (tmp_path / "train.py").write_text(text)
    (tmp_path / "helper.py").touch()
    launch = types.SimpleNamespace(
        target=["script", tmp_path / "train.py"], import_from=tmp_path, code_root="/"
    )
    assert [package for package, _ in preload.make_plan(launch, is_trial=is_trial).imports] == expected


def test_each_rank_gets_its_own_numbers_from_a_generator_that_a_package_has_not_seeded(tmp_path):
    (tmp_path / "package.py").write_text("import random; own = random.Random(); fixed = random.Random(1)")
    text = """
import os, sys
from resumer.supervisor import preload
sys.path.insert(0, sys.argv[1])
preload.run(preload.Plan([("package", "import package")], [], "/none"))
child = os.fork()
preload.tell_rank()
os.write(1, f"{sys.modules['package'].own.random()} {sys.modules['package'].fixed.random()} ".encode())
child and os.wait()
"""
    numbers = subprocess.check_output([sys.executable, "-c", text, tmp_path]).split()
    assert numbers[0] != numbers[2] and numbers[1] == numbers[3]
