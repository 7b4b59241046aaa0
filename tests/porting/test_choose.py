"""Which of the loops around a step are held. No name in these scripts gives it away."""

import re
import textwrap

import pytest

from tests.support import unedited

# Each loop that is to be held has its role in a comment.
SCRIPTS = {
    "micro-batches and several optimizers are part of a step": """
        net, a = network()
        b = torch.optim.SGD(net.parameters(), 0.1)
        for p in range(2):  # epochs
            for q in batches():  # batches
                for r in q.split(2):
                    net(r).sum().backward()
                for s in (a, b):
                    s.step()
    """,
    "updates on a rollout are part of a step": """
        net, a = network()
        for p in range(3):  # steps
            with torch.no_grad():
                rollout = torch.cat([net(torch.randn(1, 4)).expand(1, 4) for _ in range(4)])
            for q in range(2):
                for r in rollout.split(2):
                    train(net, a, r)
    """,
    "batches from no loader, after a validation": """
        net, a = network()
        for p in range(2):  # epochs
            for v in batches():
                net(v)
            for q in range(3):  # steps
                train(net, a, torch.randn(4, 4))
    """,
    "batches that are taken with next": """
        net, a = network()
        for p in range(2):  # epochs
            net(torch.ones(4))
            source = iter(batches())
            while (x := next(source, None)) is not None:  # batches
                for r in range(2):
                    train(net, a, x)
    """,
    "a loop that makes the optimizer holds the others": """
        for p in "ab":  # epochs
            net, a = network()
            net(torch.ones(4))
            for q in range(3):  # steps
                train(net, a, torch.randn(4, 4))
    """,
    "a step for a whole pass": """
        net, a = network()
        for p in range(3):  # steps
            for q in batches():
                net(q).sum().backward()
            a.step()
    """,
    "backward passes with no optimizer": """
        w = torch.ones(4, requires_grad=True)
        for p in range(2):  # epochs
            for q in batches():  # batches
                w.data -= torch.autograd.grad((q @ w).sum(), w)[0]
    """,
    "gradients for an optimizer are no steps": """
        net, a = network()
        for p in range(3):
            net(torch.ones(4)).sum().backward()
        for q in range(3):  # steps
            train(net, a, torch.randn(4, 4))
    """,
    "functions, on one line": """
        net, a = network()
        def one(data):
            for q in data: train(net, a, q)  # batches
        for p in range(2):  # epochs
            def never():
                for z in (): pass
            one(batches())
    """,
}


@pytest.mark.parametrize("case", SCRIPTS)
def test_the_loops_are_chosen_by_what_happens_in_them(case):
    lines = (unedited.PREAMBLE + textwrap.dedent(SCRIPTS[case])).splitlines()
    marks = ((number, re.search(r"# (epochs|steps|batches)$", line)) for number, line in enumerate(lines, 1))
    assert unedited.roles_in(SCRIPTS[case]) == {number: mark[1] for number, mark in marks if mark}
