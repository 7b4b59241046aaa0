"""Which loops `port: true` edits, and when it refuses."""

import ast
import cProfile
import subprocess
import textwrap

import pytest

from resumer.cli.main import main
from resumer.errors import InputError
from resumer.job.spec import Job
from resumer.porting import edit

STEP = "optimizer.step()"


def port(folder, text, port=("true",), **others):
    for name, source in {"train": text, **others}.items():
        (folder / f"{name}.py").write_text("import torch\n" + textwrap.dedent(source).strip("\n") + "\n")
    edited = edit.ported(Job(script=folder / "train.py", workdir=folder, port=port), folder)
    for file, new in edited.items():
        ast.parse(new)
        assert new.count("\n") == len(file.lines) and new.startswith("import torch; import resumer\n")
    lines = (line.strip() for new in edited.values() for line in new.splitlines()[1:])
    return sorted(line.replace("resumer.ported", "R") for line in lines if "resumer" in line)


FOUND = {
    "epochs and wrappers": (
        """
        for epoch in range(start, 9):
            for i, batch in enumerate(tqdm(loader, desc="é"), 1):
                for micro in range(4):
                    loss.backward()
                scaler.step(opt)
                scheduler.step()
            for batch in validation:
                envs.step(batch)
        """,
        [
            "for epoch in R.epochs(range(start, 9)):",
            'for i, batch in enumerate(tqdm(R.batches(loader), desc="é"), 1):',
        ],
    ),
    "while": (f"while(n < 5 or\n  more):\n    {STEP}", ["for _resumer in(R.steps_while(lambda: n < 5 or"]),
    "while around data": (
        f"while n < 5:\n    for batch in loader:\n        {STEP}",
        ["for _resumer in R.epochs_while(lambda: n < 5):", "for batch in R.batches(loader):"],
    ),
    "updates on a rollout": (
        f"""
        for iteration in range(1, 9):
            for step in range(128):
                envs.step(action)
            for epoch in range(4):
                for start in range(0, 512, 64):
                    {STEP}
        """,
        ["for iteration in R.steps(range(1, 9)):"],
    ),
    "folds, epochs and phases": (
        f"""
        for fold, (train, test) in enumerate(folds.split(rows)):
            for epoch in range(3):
                for phase in ["train", "val"]:
                    for batch in loaders[phase]:
                        for optimizer in optimizers:
                            {STEP}
        """,
        [
            "for batch in R.batches(loaders[phase]):",
            "for epoch in R.epochs(range(3)):",
            "for fold, (train, test) in enumerate(R.items(folds.split(rows))):",
            'for phase in R.items(["train", "val"]):',
        ],
    ),
    "seeds around full-batch epochs": (
        f"for seed in range(3):\n    for epoch in range(9):\n        {STEP}",
        ["for epoch in R.steps(range(9)):", "for seed in R.epochs(range(3)):"],
    ),
    "methods": (
        """
        class Trainer:
            def __init__(self):
                self.adam = torch.optim.Adam(p)
            def one(self, batch):
                self.adam.step()
            def train(self):
                bar = trange(5)
                for epoch in bar:
                    for batch in self.data:
                        self.one(batch)
                    for batch in self.validation:
                        self.model.train()
        def never_called():
            for batch in other:
                optimizer.step()
        Trainer().train()
        """,
        ["for batch in R.batches(self.data):", "for epoch in R.epochs(bar):"],
    ),
    "a framework's trainer": (
        "from trl import SFTTrainer\ntuner = SFTTrainer(model)\nmodel.train()\nresult = tuner.train()",
        ["result = R.trainer(tuner).train()"],
    ),
}


@pytest.mark.parametrize("case", FOUND)
def test_the_training_loops_are_edited_and_no_others(tmp_path, case):
    text, expected = FOUND[case]
    assert port(tmp_path, text) == expected


def test_loops_are_found_across_files(tmp_path):
    script = (
        "import engine\ndef main():\n    for epoch in range(3):\n        engine.train(epoch)\nspawn(main)"
    )
    engine = f"def train(epoch):\n    for batch in loader:\n        {STEP}\nif __name__ == '__main__':\n    train(0)"
    assert port(tmp_path, script, engine=engine) == [
        "for batch in R.batches(loader):",
        "for epoch in R.epochs(range(3)):",
    ]


FOLDS = f"for fold in range(5):\n    for epoch in range(3):\n        for batch in loader:\n            {STEP}"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            f"for a in one:\n    for b in a:\n        {STEP}",
            ["train.py:2  for a in one:", "`port: [train.py:2, train.py:3]`"],
        ),
        (f"for a in one:\n    {STEP}\nfor b in other:\n    {STEP}", ["train.py:2", "train.py:4"]),
        ("for a in one:\n    print(a)", ["found no loop"]),
        ("import resumer\nresumer.start()", ["calls resumer.start by itself"]),
        ("for a in", ["not valid Python"]),
    ],
)
def test_it_never_guesses(tmp_path, text, words):
    with pytest.raises(InputError) as raised:
        port(tmp_path, text)
    assert [word for word in words if word not in str(raised.value)] == []


def test_the_work_grows_linearly_with_the_source(tmp_path):
    def calls_for(lines):
        text = "y = layer(x)\n" * lines + f"for batch in loader:\n    {STEP}"
        with cProfile.Profile() as profile:
            assert port(tmp_path, text) == ["for batch in R.batches(loader):"]
        return sum(each.callcount for each in profile.getstats())

    assert calls_for(300) < 11 * calls_for(30)


def test_the_user_can_choose(tmp_path):
    chosen = port(tmp_path, FOLDS, ("train.py:3", "train.py:4"))
    assert chosen == ["for batch in R.batches(loader):", "for epoch in R.epochs(range(3)):"]
    with pytest.raises(InputError, match="where no loop begins"):
        port(tmp_path, FOLDS, ("train.py:5",))


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_the_diff_can_be_applied_and_the_command_touches_no_file(tmp_path, capsysbinary, ending):
    before = f"import torch\nfor a in one:\n    {STEP}".replace("\n", ending).encode()
    (tmp_path / "train.py").write_bytes(before)
    (tmp_path / "job.yaml").write_text("script: train.py")
    assert main(["port", str(tmp_path / "job.yaml")]) == 0
    assert (tmp_path / "train.py").read_bytes() == before
    subprocess.run(["git", "apply", "-p0"], input=capsysbinary.readouterr().out, cwd=tmp_path, check=True)
    assert f"for a in resumer.ported.batches(one):{ending}".encode() in (tmp_path / "train.py").read_bytes()
