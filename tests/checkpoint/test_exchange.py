"""export, import and load, each against the other side's own reader or writer."""

import os
import pickle
import shutil

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import resumer
from resumer.cli.main import main
from tests.support import snippets

pytestmark = [pytest.mark.filterwarnings("ignore:torch.distributed is"), pytest.mark.xdist_group("exchange")]

SCRIPT = """
    run = resumer.start(1)
    model = DDP(nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4)))
    optimizer = torch.optim.Adam(model.parameters(), 0.5)
    run.track(model=torch.compile(model, backend="eager"), optimizer=optimizer)
    for step in run.steps(2):
        if step == 0 and run.rank == 0:
            torch.save([model.module.state_dict(), optimizer.state_dict()], f"{HERE}/first.pt")
        optimizer.zero_grad()
        model(torch.ones(3)).sum().backward()
        optimizer.step()
        run.save(wait=True)
"""


def trained():
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4))
    optimizer = torch.optim.Adam(model.parameters(), 0.25)
    model(torch.randn(3)).sum().backward()
    optimizer.step()
    return model, optimizer


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    snippets.run(folder := tmp_path_factory.mktemp("exported"), SCRIPT, 3)
    return folder / "runs/script"


@pytest.mark.parametrize(
    ("name", "loader"), [("w.safetensors", safetensors.torch.load_file), ("w.pt", torch.load)]
)
@pytest.mark.long(from_case=1)
def test_exported_weights_load_into_the_bare_model(run, tmp_path, name, loader):
    assert main(["export", str(run), "--step", "1", "--to", str(tmp_path / name)]) == 0
    model, _ = trained()
    model.load_state_dict(loader(tmp_path / name))
    torch.testing.assert_close(dict(model.state_dict()), resumer.load(run, step=1)["model"], rtol=0, atol=0)
    assert not torch.equal(model[0].weight, resumer.load(run)["model"]["0.weight"])


def test_the_whole_state_loads_with_torch_distributed_checkpoint(run, tmp_path):
    assert main(["export", str(run), "--to", str(tmp_path / "folder")]) == 0
    state = dict(zip(("model", "optimizer"), get_state_dict(*trained()), strict=True))
    dcp.load(state, checkpoint_id=tmp_path / "folder")
    ours = resumer.load(run)
    assert torch.equal(state["model"]["1.bias"], ours["model"]["1.bias"])
    assert torch.equal(
        state["optimizer"]["state"]["1.bias"]["exp_avg"], ours["optimizer"]["state"][3]["exp_avg"]
    )
    assert state["optimizer"]["param_groups"][0]["lr"] == 0.5


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--step", "9", "--to", "a.pt"], "no checkpoint of step 9. It has steps 1, 2"),
        (["--to", "a.onnx"], ".onnx is not a format"),
        (["--to", "."], "exists"),
        (["--to", "a.pt", "--object", "nope"], "It has: model, optimizer"),
    ],
)
def test_a_bad_export_writes_nothing(run, tmp_path, monkeypatch, capsys, args, message):
    monkeypatch.chdir(tmp_path)
    assert main(["export", str(run), *args]) == 2
    assert message in capsys.readouterr().err
    assert not os.listdir()


def do_import(folder, source):
    snippets.write(folder, SCRIPT)
    (folder / "script.yaml").write_text("script: script.py\nprocs_per_node: 3\n")
    return main(["import", str(folder / "script.yaml"), "--from", str(source)])


def test_an_import_names_the_command_that_starts_that_very_run(tmp_path, capsys):
    snippets.write(tmp_path, SCRIPT)
    (job := tmp_path / "script.yaml").write_text("script: script.py\n")
    torch.save({"weight": torch.ones(2)}, source := tmp_path / "weights.pt")
    assert main(["import", str(job), "--from", str(source), "--set", "name=a b"]) == 0
    assert capsys.readouterr().out.endswith(f"resumer submit {job} --set 'name=a b'\n")


@pytest.mark.parametrize("kind", ["safetensors", "pt", "folder"])
@pytest.mark.long(from_case=1)
def test_a_run_starts_from_an_import(tmp_path, capsys, kind):
    model, optimizer = trained()
    prefixed, source = (
        {f"module.{key}": value for key, value in model.state_dict().items()},
        tmp_path / f"from.{kind}",
    )
    if kind == "safetensors":
        safetensors.torch.save_file(prefixed, source)
    elif kind == "pt":
        torch.save(
            {"state_dict": prefixed, "optimizer_state_dict": optimizer.state_dict(), "epoch": 3}, source
        )
    else:
        dcp.save(
            {"model": prefixed, "optimizer": get_state_dict(model, optimizer)[1], "epoch": 3},
            checkpoint_id=source,
        )
    assert do_import(tmp_path, source) == 0
    said = capsys.readouterr().out
    assert "began with 'module.'" in said and "Not carried over" in said
    assert ("epoch is no state dict" in said) == (kind != "safetensors")
    log = snippets.run(tmp_path, SCRIPT, 3).log
    weights, moments = torch.load(tmp_path / "first.pt")
    torch.testing.assert_close(weights, model.state_dict(), rtol=0, atol=0)
    if kind == "safetensors":
        assert "tracked, but not in the checkpoint: optimizer" in log
    else:
        torch.testing.assert_close(moments["state"], optimizer.state_dict()["state"], rtol=0, atol=0)
    assert do_import(tmp_path, source) == 2


def test_files_that_a_node_wrote_to_its_own_disk_are_diagnosed(tmp_path, capsys):
    snippets.run(tmp_path, """
        import torch.distributed.checkpoint as dcp
        torch.distributed.init_process_group("gloo")
        model = nn.Sequential(*[nn.Linear(9, 9) for _ in range(3)])
        dcp.save({"model": model.state_dict()}, checkpoint_id=f"{HERE}/from")
    """, 3)  # fmt: skip
    (tmp_path / "from/__2_0.distcp").unlink()
    assert do_import(tmp_path, tmp_path / "from") == 2
    assert "those of ranks [2]" in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("name", ["trap.pt", "folder/.metadata"])
def test_an_import_runs_no_code(tmp_path, capsys, name):
    (tmp_path / "folder").mkdir()
    with (tmp_path / name).open("wb") as file:
        (torch.save if name.endswith("pt") else pickle.dump)(Trap(tmp_path / "sprung"), file)
    assert do_import(tmp_path, tmp_path / name.partition("/")[0]) == 2
    assert "could run code" in capsys.readouterr().err
    assert not (tmp_path / "sprung").exists()


def test_a_reader_whose_checkpoint_is_pruned_gets_a_clear_error(run, tmp_path):
    from resumer.checkpoint.interop import load

    checkpoint = load.find(shutil.copytree(run, tmp_path / "copy"), 1)
    checkpoint.shared()
    shutil.rmtree(checkpoint.folder.path)
    with pytest.raises(resumer.ResumerError, match="removed while it was being read"):
        load.read(checkpoint)
