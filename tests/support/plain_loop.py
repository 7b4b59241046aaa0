"""A script with the plainest loop, around one set-up and one line."""

from tests.support import idioms

LOOP = """
for epoch in run.epochs(3):
    for x, y in run.batches(loader):
        {}
result(model)
"""


def whole(set_up, line):
    return idioms.script("run, model, optimizer, loader = start()", set_up, LOOP.format(line))


STEP = "train(run, model, optimizer, x, y * {})"
