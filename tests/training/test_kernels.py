"""Deterministic kernels are the default, and break no script. On a CPU, `put_` has none."""

import contextlib

import pytest
import torch

from resumer import device as devices
from resumer.checkpoint.format import tensors
from resumer.checkpoint.staging import Staging
from resumer.checkpoint.writer import Changed, FilePlan, Piece
from resumer.device.base import Device
from resumer.training.checks import kernels
from tests.support import idioms, snippets

PUT = """
import warnings, torch, resumer
run = resumer.start(0{options})
warnings.simplefilter("ignore")
for step in run.steps(4):
    print("WARN ONLY", torch.is_deterministic_algorithms_warn_only_enabled())
    if step: torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
"""


def test_an_operation_with_no_deterministic_kernel_costs_no_retry_and_is_named_once(project):
    (project.folder / "put.py").write_text(PUT.format(options=""))
    project.job(script="put.py", procs_per_node=1, retries=0).submit()
    status = project.status()
    assert (status["state"], status["exact"]) == ("completed", None)
    assert [text.partition(" ")[0] for text in status["unrestored"]] == ["put_"]
    assert "WARN ONLY False" in project.run.attempt(1).rank_log(0).read_text()


def test_with_no_supervisor_it_goes_on_at_once(tmp_path):
    assert snippets.run(tmp_path, PUT.format(options="")).log.count("put_ ran with a kernel that is not") == 1


def test_asked_for_by_name_they_raise(tmp_path):
    result = snippets.run(tmp_path, PUT.format(options=", deterministic=True"), expect=1)
    assert "put_ does not have a deterministic implementation" in result.log


@pytest.mark.parametrize("wanted", [None, False])
def test_the_switches_are_settled_when_the_loop_is_entered(tmp_path, wanted):
    text = f"""
        run, model, _, _ = start(deterministic={wanted})
        torch.backends.cudnn.benchmark = True
        for _ in run.steps(1):
            result(model, torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled())
    """
    assert (
        idioms.run(tmp_path, text, count=1).results["result-0"].endswith(f"{wanted is False, wanted is None}")
    )


def test_an_older_run_keeps_its_setting():
    assert not kernels.choose(None, {"deterministic": False}, can_be_strict=True)["deterministic"]
    assert kernels.choose(None, {}, can_be_strict=True) == {"deterministic": True, "warn_only": False}


class OnDevice(torch.Tensor):
    is_cpu = False


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("start", [0, 1 << 16], ids=["whole", "cut"])
def test_a_late_copy_of_weights_that_were_swapped_out_and_back_is_refused(monkeypatch, swapped, start):
    weights = torch.ones(1 << 16)
    live = weights.as_subclass(OnDevice)

    class Swapping(Device):
        def copy(self, source, target):
            weights.add_(swapped)
            target.copy_(source)
            weights.fill_(1)

    monkeypatch.setattr(devices, "of", Swapping)
    piece = Piece(
        "w", live, start, live.nbytes, tensors.fingerprint_all({"w": live})["w"], optimizer_owned=True
    )
    staging = Staging()
    staging.begin([FilePlan(0, False, [piece])], late=True)
    with pytest.raises(Changed) if swapped else contextlib.nullcontext():
        staging.finish()


COMPILED = """
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.abspath(f"cache-{os.getpid()}")
    from torch._inductor import cpp_builder
    build = cpp_builder.run_compile_cmd
    cpp_builder.run_compile_cmd = lambda *given, **more: print("building C++") or build(*given, **more)
    torch.manual_seed(0)
    bare = nn.Sequential(nn.Linear(4, 1, bias=False), nn.Tanh())
    run, model, optimizer, loader = start(wrap=lambda _: torch.compile(bare, dynamic=False))
    for x, y in run.batches(loader):
        train(run, model, optimizer, x, y)
    from torch._dynamo.utils import counters
    result(model, counters["inductor"]["fxgraph_cache_hit"], counters["inductor"]["fxgraph_cache_miss"])
"""


@pytest.mark.long
def test_a_node_with_an_empty_cache_compiles_no_graph_again(tmp_path):
    stopped = idioms.run(tmp_path, COMPILED, 1, stops=[2])
    assert stopped.results["result-0"].endswith("(2, 0)") and stopped.status.exact
    assert ["building C++" in log for log in stopped.logs] == [True, False]
