"""Attempts of a script in this process, with nothing between them and `resumer.snapshot`."""

import functools
import json
import random
import sys
import textwrap
import time
import types

import numpy as np
import pytest
import torch

from resumer.checkpoint.format.trees import Decoder, State
from resumer.snapshot import entries, unseen
from resumer.snapshot.baseline import Baseline, BoundaryObjects
from resumer.snapshot.clocks import Pause
from resumer.snapshot.contents import Scope
from resumer.snapshot.graph import ObjectGraph, name_of
from resumer.snapshot.reader import TableReader
from resumer.snapshot.writer import Known, TableWriter

MODULE = "script_in_process"

PREAMBLE = """
import collections, copy, hashlib, itertools, os, random, types
import numpy as np, torch
from torch import nn

class Wrapper(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module
    def forward(self, x): return self.module(x)

def disturb(run): pass

def train(run, model, optimizer, x, y):
    loss = (model(x) - y).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()

run = types.SimpleNamespace(step=0)
model = Wrapper(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 1)))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
"""


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


class Attempt:
    """A script whose set-up has just run. Each step is seeded by its number, so only objects carry state."""

    def __init__(self, monkeypatch, folder, set_up, line):
        self.script = types.ModuleType(MODULE)
        self.script.__file__ = str(folder / f"{MODULE}.py")
        monkeypatch.setitem(sys.modules, MODULE, self.script)
        self._line = compile(line, self.script.__file__, "exec")
        seed(0)
        exec(compile(PREAMBLE + textwrap.dedent(set_up), self.script.__file__, "exec"), vars(self.script))

    def enter_loop(self):
        """Note what the set-up has built, as resumer does when the loop begins."""
        self._scopes = {f"{MODULE} ": Scope(f"{MODULE} ", vars(self.script))}
        self._graph = ObjectGraph()
        self._graph.namespaces.add(id(vars(self.script)))
        self._graph.add(self._scopes)
        self._watched = unseen.Watched(self._graph)
        self._baseline = Baseline(self._graph)

    def train(self, start, end):
        for step in range(start, end):
            seed(1 + step)
            self.script.run.step = step
            self.script.x = torch.randn(4, 4)
            self.script.y = torch.randn(4, 1)
            exec(self._line, vars(self.script))

    def weights(self):
        return [parameter.tolist() for parameter in self.script.model.parameters()]

    def _objects(self):
        return BoundaryObjects(self._baseline, self._scopes, (), ())

    def save(self):
        """Return the changes as JSON text and copies of tensors, which share nothing with this attempt."""
        state = State()
        objects = self._objects()
        writer = TableWriter(state, "table", Known(self._graph, self._baseline.hash_all(but=())))
        written, left_out = entries.write(writer, objects.changes(lambda _: False))
        assert left_out == []
        table = entries.table_of(writer, objects, written)
        return json.dumps(table), {name: tensor.clone() for name, tensor in state.tensors.items()}

    def restore(self, text, tensors):
        table = json.loads(text)
        decode = Decoder(tensors, on_dtensor=None)
        reader = TableReader(table, lambda tree: decode(tree, "table"), self._graph, {}, {})
        changes = entries.SavedChanges(self._objects(), table["entries"], Pause(time.time(), time.time()))
        changes.apply(reader)
        reader.finish()
        assert (changes.missing, reader.problems) == ([], {})

    def unseen(self):
        """Return the names of the objects whose state no checkpoint can hold."""
        nodes = self._graph.nodes
        return {name_of(node.path) for node in nodes if unseen.why(node.get())} | set(
            self._watched.changed(nodes)
        )


@pytest.fixture
def attempt(monkeypatch, tmp_path):
    """A function that begins an attempt, from a set-up and the loop's line."""
    monkeypatch.chdir(tmp_path)
    return functools.partial(Attempt, monkeypatch, tmp_path)
