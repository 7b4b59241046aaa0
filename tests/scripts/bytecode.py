"""Checks of all that reads frames and bytecode. It needs no torch, so any version of Python can run it."""

import functools
import itertools
import random
import sys

from resumer.cpython import caches, exits, frames, liveness, self_test, sets, wrapping

seen = {}


class Loop:
    def __init__(self):
        self.left = 3

    def __iter__(self):
        return self

    def __next__(self):
        frame = sys._getframe(1)
        flow = liveness.flow_of(frame.f_code)
        seen.update(live=flow.live(frame.f_lasti))
        if self.left == 2 and "rebind" in frame.f_code.co_name:
            frames.assign(frame, {"total": 100})
        self.left -= 1
        if self.left < 0:
            raise StopIteration
        return self.left

    def __del__(self):
        seen["exit"] = exits.how_left(sys._getframe(1)).name


def carrying(model):
    best, ahead, unused, squares = 9, 0, 0, []
    for item in Loop():
        loss = model + ahead + item
        ahead, unused = item, item
        try:
            squares = [best * best for best in range(item)]
        finally:
            best = min(best, loss)
    return squares, unused


def rebinding():
    total = 0
    for _ in Loop():
        total += 1
    return total


def leaving(how):
    for _ in Loop():
        if how == "break":
            break
        if how == "return":
            return
        if how == "exit":
            sys.exit(0)
        if how == "fail":
            sys.exit(3)
        if how == "raise":
            raise SystemExit(how)


carrying(1)
assert {"model", "ahead", "best"} <= seen["live"] and not {"loss", "unused", "squares"} & seen["live"], seen
assert rebinding() == 102
for how, expected in {
    "break": "BREAK",
    "return": "BREAK",
    "exit": "BREAK",
    "fail": "ERROR",
    "raise": "ERROR",
}.items():
    try:
        leaving(how)
    except SystemExit:
        assert how not in ("break", "return")
    assert seen.pop("exit") == expected, (how, expected)
counter = enumerate("abc", 5)
assert wrapping.set_count(counter, 40) and next(counter) == (40, "a")


def naming(a):
    a.b.c += 1
    a.d = sys.path.copy()


assert liveness.dotted_names(naming.__code__) >= {
    (("a", "b", "c"), False),
    (("a", "d"), True),
    (("sys", "path"), False),
}


def counting(size, typed):
    calls = itertools.count()
    return functools.lru_cache(size, typed)(lambda *arguments, **keywords: next(calls))


CALLS = [((), {}), ((1,), {}), (("a", 2.0), {}), (((1, 2),), {}), ((), {"x": 1}), ((1, 2), {"x": 1, "y": 2})]
for size, typed in itertools.product([None, 6], [False, True]):
    first, second = counting(size, typed), counting(size, typed)
    results = [first(*arguments, **keywords) for arguments, keywords in CALLS]
    caches.fill(second, caches.entries(first))
    assert [second(*arguments, **keywords) for arguments, keywords in CALLS[::-1]] == results[::-1]
    assert second("new") == 0, "its own code is back"

self_test.require_readable()
assert liveness.reads_by_name((lambda: vars()).__code__)
assert not liveness.reads_by_name((lambda: vars(sys)).__code__)


def stir(members, seed):
    draw = random.Random(seed)
    for _ in range(draw.randrange(300)):
        number = draw.randrange(-5, 400)
        draw.choice([members.add, members.add, members.discard])(draw.choice([number, str(number)]))
        if members and draw.random() < 0.1:
            members.pop()
    return members


for seed in range(200):
    original = stir(set(), seed)
    rebuilt = set(sorted(original, key=repr))  # noqa: C414
    sets.arrange(rebuilt, sets.layout(original))
    assert list(stir(rebuilt, -seed)) == list(stir(original, -seed)), seed
