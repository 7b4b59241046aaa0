"""The manual's commands, as they are typed there."""

import re
import shlex

import pytest

from resumer.cli.main import parser
from tests.support.project import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

SCRIPT = """
import argparse, torch, resumer
parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--out")
args = parser.parse_args()
run = resumer.start(0)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), args.lr)
run.track(model=model, optimizer=optimizer)
for epoch in run.epochs(args.epochs):
    for _ in run.steps(50):
        optimizer.zero_grad()
        model(torch.randn(2)).square().backward()
        optimizer.step()
    run.log(val_loss=abs(epoch - 3))
"""


def commands(page):
    blocks = re.findall(r"^```\w*\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    typed = (line.removeprefix("$ ") for block in blocks for line in block.splitlines())
    lines = (line for line in typed if line.startswith("resumer "))
    return [shlex.split(line, comments=True)[1:] for line in lines if "─" not in line]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_parses(page):
    assert all(parser().parse_args(words).command for words in commands(page))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_to_a_heading_finds_it(page):
    for name, anchor in re.findall(r"\]\(([^)#:]*)#([^)]+)\)", page.read_text()):
        assert anchor in anchors(page.parent / name if name else page)


@pytest.mark.long
def test_the_recipes_run_in_their_order(project):
    (project.folder / "train.py").write_text(SCRIPT)
    job = "script: train.py\ncheckpoint: {keep_every: 100, keep_best: min val_loss}"
    (project.folder / "gpt.yaml").write_text(job)
    project.resumer("submit", "gpt.yaml", "--local")
    recipes = commands(ROOT / "docs/recipes.md")
    assert len(recipes) > 10
    for words in recipes:
        project.resumer(*words, *["--local"] * (words[0] == "submit"))
    assert {name: project.status(name)["step"] for name in ("gpt", "spike", "cool")} == dict.fromkeys(
        ("gpt", "spike", "cool"), 1000
    )
    assert (project.folder / "best.safetensors").exists()
