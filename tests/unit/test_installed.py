"""A library is told from a project's module of the same name by how it was installed."""

import json
import sys
import types

import pytest

from resumer.cpython import frames


@pytest.mark.parametrize(
    ("how", "is_installed"),
    [("not at all", False), ("target", True), ("editable", True), ("elsewhere", False)],
)
def test_a_package_outside_site_packages_is_a_library_only_if_pip_put_it_there(
    tmp_path, monkeypatch, how, is_installed
):
    project = tmp_path / "project"
    if how != "not at all":
        record = (project if how == "target" else tmp_path / "site") / "some_library-1.0.dist-info"
        record.mkdir(parents=True)
        (record / "METADATA").write_text("Name: some_library\nVersion: 1.0\n")
        origin = project if how == "editable" else tmp_path / "other"
        (record / "direct_url.json").write_text(json.dumps({"url": origin.as_uri()}))
        monkeypatch.syspath_prepend(record.parent)
    module = types.ModuleType("some_library.core")
    module.__file__ = str(project / "some_library/core.py")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    assert frames.is_installed.__wrapped__(module.__name__) is is_installed
