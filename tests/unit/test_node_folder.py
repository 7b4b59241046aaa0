"""What a killed supervisor leaves in a node's memory."""

import os
from pathlib import Path

from resumer.supervisor import node


def test_the_last_supervisor_to_leave_removes_what_killed_ones_left(tmp_path, monkeypatch):
    monkeypatch.setattr(node, "MEMORY", str(tmp_path))
    killed, starting = (tmp_path / f"resumer-{os.getuid()}-{name}" for name in ("killed", "starting"))
    with node.folder_in_memory() as living:
        Path(living, "pages").mkdir()
        with node.folder_in_memory():
            (killed / "pages").mkdir(parents=True)
            starting.mkdir()
        assert set(tmp_path.iterdir()) == {Path(living), starting}
    assert list(tmp_path.iterdir()) == [starting]
