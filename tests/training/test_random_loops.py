"""Unedited scripts with random nested loops and files, stopped and killed anywhere, against plain Python.

RANDOM_LOOPS sets how many there are, and RANDOM_LOOPS_SEED gives other ones.
"""

import os
import random

import pytest

from tests.support import unedited

SET_UP = """\
model, optimizer = network()
loader, scale, history = batches(), 1.0, []
report = open('out/report.txt', 'w', 1)
def weight():
    return model[0].weight.sum().item()
def append(name, *things):
    with open(name, "a") as file:
        print(*things, file=file)
"""

# Each runs once in the set-up, and may add a line to every step.
SET_UPS = [
    ("log = open('out/open.txt', 'w')\nprint('head', file=log)", "print(loss, file=log, flush=True)"),
    ("buffered = open('out/buffered.txt', 'a')", "print(loss, file=buffered)"),
    ("open('out/emptied.txt', 'w').close()", "append('out/emptied.txt', loss)"),
    ("if os.path.exists('out/last.pt'): model.load_state_dict(torch.load('out/last.pt'))", "pass"),
    ("assert not os.path.exists('out/new')\nos.mkdir('out/new')", "append('out/new/log.txt', loss)"),
    (
        "os.makedirs('out/tries', exist_ok=True)\n"
        "folder = f\"out/tries/{len(os.listdir('out/tries'))}\"\nos.mkdir(folder)",
        "append(folder + '/log.txt', loss)",
    ),
    (
        "if not os.path.exists('out/cache.txt'): append('out/cache.txt', 0.9)\n"
        "cached = float(open('out/cache.txt').read())",
        "scale *= cached ** 0.1",
    ),
]

# PLACE stands for the loops' variables.
WRITES = [
    "append('out/log.txt', PLACE, weight())",
    "torch.save(model.state_dict(), 'out/last.pt')",
    "torch.save(model.state_dict(), 'out/last.tmp'); os.replace('out/last.tmp', 'out/last.pt')",
    "json.dump(weight(), open('out/value.json', 'w'))",
    "json.dump(scale, open(f'out/{len(history)}.json', 'w')); history.append(scale)",
    "if os.path.exists('out/value.json'): os.remove('out/value.json')",
    "if os.path.exists('out/log.txt'): os.replace('out/log.txt', 'out/old-log.txt')",
]
READS = [
    "if os.path.exists('out/last.pt') and random.random() < 0.5: model.load_state_dict(torch.load('out/last.pt'))",
    "if os.path.exists('out/value.json'): scale = 1 + json.load(open('out/value.json')) / 50",
    "if os.path.exists('out/log.txt'): scale = 1 + len(open('out/log.txt').readlines()) / 50",
    "scale = 1 + len(os.listdir('out')) / 50",
]
IN_MEMORY = [
    "scale = 1 / (1 + weight() ** 2)",
    "history.append(random.random())",
    "scale *= 0.5 + random.random()",
]
REBUILDS = [
    "model, optimizer = network()",
    "optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)",
    "report = open(f'out/report-{len(history)}.txt', 'w', 1); print(PLACE, file=report); history.append(0)",
    "os.mkdir(f'out/{len(history)}'); append(f'out/{len(history)}/made.txt', weight()); history.append(0)",
    "loader = batches(8 + 4 * (weight() > 0))",
]

OUTER = [
    ("for seed in range(2):", "seed"),
    ("for fold, part in enumerate(torch.randn(4).split(2)):", "fold"),
    ("for fold, part in enumerate(part for _ in 'a' for part in np.random.permutation(9)[:2]):", "int(part)"),
    ("for name, rate in {'a': 1, 'b': 2}.items():", "name"),
]
EPOCHS = ("for epoch in range(1, 3):", "epoch")
PHASES = ("for phase in ['warm', 'main']:", "phase")
INNERMOST = [
    "for i, x in enumerate(loader):",
    "for i, x in enumerate(DataLoader(torch.randn(8, 4) * scale, 4, shuffle=True), 1):",
    "for i, x in enumerate(torch.randn(6, 4).split(2)):",
]


def build(choose):
    """Return a script, with statements ahead of and after each of its nested loops."""
    loops = [*choose.sample(OUTER, choose.randint(0, 1)), EPOCHS, *[PHASES] * choose.randint(0, 1)]
    set_ups = choose.sample(SET_UPS, choose.randint(0, 3))
    place = ", ".join(variable for _, variable in loops)

    def statements(kinds, most, place):
        return [line.replace("PLACE", place) for line in choose.sample(kinds, choose.randint(0, most))]

    anywhere = WRITES + READS + IN_MEMORY
    lines = [
        *statements(anywhere, 1, "i"),
        "loss = train(model, optimizer, x * scale)",
        "print(loss, file=report)",
        *(line for _, line in set_ups),
        f"tick({place}, i)",
        *statements(anywhere, 2, "i"),
        *["if i == 1: break"] * (choose.random() < 0.2),
    ]
    lines = [choose.choice(INNERMOST), *indented(lines)]
    if choose.random() < 0.3:  # Another loop comes first.
        earlier = ["losses.append(train(model, optimizer, x))", *statements(anywhere, 1, "0")]
        mean = "history.append(sum(losses) / len(losses))"
        lines = ["losses = []", "for x in loader:", *indented(earlier), mean, "losses = []", *lines]
    for head, variable in reversed(loops):
        before = statements(anywhere + REBUILDS, 3, variable)
        lines = [head, *indented([*before, *lines, *statements(anywhere, 2, variable)])]
    lines = [
        *SET_UP.splitlines(),
        *"\n".join(text for text, _ in set_ups).splitlines(),
        *lines,
        *statements(WRITES, 1, "0"),
        "result(model, scale, history)",
    ]
    return "\n".join(["def main():", *indented(lines), "main()"] if choose.random() < 0.5 else lines)


def indented(lines):
    return ["    " + line for line in lines]


FIRST = int(os.environ.get("RANDOM_LOOPS_SEED", "0"))
NUMBERS = range(FIRST, FIRST + int(os.environ.get("RANDOM_LOOPS", "30")))


@pytest.mark.long(from_case=2)
@pytest.mark.parametrize("number", NUMBERS)
def test_it_ends_with_the_weights_and_the_files_of_plain_python(tmp_path, number):
    choose = random.Random(number)
    text = build(choose)
    plain = unedited.run(tmp_path / "plain", text)
    plan = {place: choose.choice(["USR2", "KILL"]) for place in choose.choices(plain.ticks[:-1], k=2)}
    disturbed = unedited.run(tmp_path / "disturbed", text, plan)
    assert (disturbed.results, disturbed.files) == (plain.results, plain.files), (text, plan, disturbed.log)
    assert disturbed.status.exact is not False and "resumer: warning" not in disturbed.log, disturbed.log


@pytest.mark.long
def test_with_no_rollback_some_do_not(tmp_path):
    off = "from resumer.files import rollback; rollback._plan = lambda *_: []"
    text = build(random.Random(0))
    plain = unedited.run(tmp_path / "plain", text)
    disturbed = unedited.run(tmp_path / "disturbed", text, {plain.ticks[-2]: "KILL"}, SABOTAGE=off)
    assert not disturbed.ends_as(plain)
