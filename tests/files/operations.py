"""Random file operations, and a small tree of files to make them on."""

import glob
import os
import shutil
import tempfile
from pathlib import Path

from hypothesis import strategies as st

from tests.support.project import contents

FILES = st.sampled_from(
    ["a", "new", "d/b", "d/new", "d/e/c", "to-a", "to-d/b", "made/x", "d/../a", "moved/b"]
)
FOLDERS = st.sampled_from(["d", "d/e", "made", "empty", "moved"])


def late(name):
    return lambda *paths: getattr(os, name)(*paths)


def append(path):
    with open(path, "a") as file:
        file.write("+")


def through_a_temporary_file(path):
    with tempfile.NamedTemporaryFile("w", dir=os.path.dirname(path) or ".", delete=False) as file:
        file.write("swapped")
    try:
        os.replace(file.name, path)
    finally:
        Path(file.name).unlink(missing_ok=True)


OPERATIONS = st.one_of(
    st.tuples(st.sampled_from([append, late("remove"), through_a_temporary_file, os.path.islink]), FILES),
    st.tuples(
        st.sampled_from([lambda path: Path(path).write_text("w"), lambda path: os.chmod(path, 0o600)]), FILES
    ),
    st.tuples(
        st.sampled_from([late("mkdir"), late("rmdir"), shutil.rmtree, lambda path: sorted(os.listdir(path))]),
        FOLDERS,
    ),
    st.tuples(
        st.sampled_from([late("rename"), shutil.copy2]), FILES, st.sampled_from(["new", "d/new", "d/e/c"])
    ),
    st.tuples(st.just(late("rename")), st.just("d"), st.just("moved")),
    st.tuples(
        st.just(late("symlink")), st.sampled_from(["a", "d"]), st.sampled_from(["new", "made", "to-a"])
    ),
    st.tuples(st.just(late("rename")), FOLDERS, FOLDERS),
    st.tuples(st.just(shutil.copytree), st.just("d"), st.just("made")),
)


def fill(folder):
    (folder / "d/e").mkdir(parents=True)
    (folder / "empty").mkdir()
    for name in ("a", "d/b", "d/e/c"):
        (folder / name).write_text(name)
    (folder / "to-a").symlink_to("a")
    (folder / "to-d").symlink_to("d")
    return folder


def play(folder, operations):
    os.chdir(folder)
    results = []
    for function, *paths in operations:
        try:
            results.append(function(*paths))
        except OSError as error:
            results.append(type(error))
    return results, contents("."), sorted(glob.glob("**", recursive=True))
