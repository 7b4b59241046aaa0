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
    warnings.simplefilter("error" if step % 2 else "ignore")
    if step: torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
"""


def test_an_operation_with_no_deterministic_kernel_costs_no_retry_and_is_named_once(project):
    (project.folder / "put.py").write_text(PUT.format(options=""))
    project.job(script="put.py", procs_per_node=1, retries=0).submit()
    status = project.status()
    assert (status["state"], status["exact"]) == ("completed", None)
    assert [text.partition(" ")[0] for text in status["unrestored"]] == ["put_"]
    assert project.reasons() == ["completed"], "the script met no error, so it needed no restart"


@pytest.mark.long
def test_an_older_run_is_strict_until_an_operation_refuses(project):
    (project.folder / "put.py").write_text(PUT.format(options=""))
    project.job(script="put.py", procs_per_node=1, retries=0).as_older_run().submit()
    assert project.reasons() == ["crashed", "completed"]
    assert [text.partition(" ")[0] for text in project.status()["unrestored"]] == ["put_"]


ATTENTION = """
    from torch.nn.attention import SDPBackend, sdpa_kernel
    modes, library = [], torch.library.Library("aten", "IMPL")
    def kernel(gradient, *_, **__):
        modes.append(torch.get_deterministic_debug_mode())
        return gradient.clone(), gradient.clone(), gradient.clone()
    library.impl("_scaled_dot_product_flash_attention_backward", kernel, "CPU")
    run, cuda, x = resumer.start(0), torch.backends.cuda, torch.ones(1, 1, 2, 8)
    for _ in run.steps(1):
        torch.ops.aten._scaled_dot_product_flash_attention_backward(*[x] * 6, None, None, 2, 2, 0.0, False, x, x)
        assert (modes, torch.get_deterministic_debug_mode()) == ([2], 1)
        assert not cuda.cudnn_sdp_enabled()
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]):
            assert not cuda.cudnn_sdp_enabled()
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            assert cuda.cudnn_sdp_enabled()
            __import__("warnings").warn("cuDNN Attention defaults to a non-deterministic algorithm. To explicitly")
"""


def test_attention_alone_is_strict_and_cudnns_runs_only_where_the_script_insists(tmp_path):
    assert (
        "cuDNN Attention ran with a kernel that is not deterministic" in snippets.run(tmp_path, ATTENTION).log
    )


FLASH = """
import os, torch, resumer
class Flash(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 2)
    @staticmethod
    def backward(context, gradient):
        if os.environ.get("FLASH_ATTENTION_DETERMINISTIC") == "1" or torch.are_deterministic_algorithms_enabled():
            raise {}
        return gradient * 2
run = resumer.start(0)
for step in run.steps(2):
    try:
        Flash.apply(torch.ones((), requires_grad=True)).backward()
    except BaseException:
        open("skipped", "w").close()
"""


@pytest.mark.long
def test_flash_attentions_refusal_never_reaches_the_script_and_costs_no_retry(project):
    refusal = 'RuntimeError("Deterministic backward not supported for hdim 256.")'
    (project.folder / "flash.py").write_text(FLASH.format(refusal))
    project.job(script="flash.py", procs_per_node=1, retries=0).submit()
    status = project.status()
    assert (project.reasons(), status["exact"]) == (["crashed", "completed"], None)
    assert "FlashAttention refused" in status["unrestored"][0]
    assert not (project.folder / "skipped").exists()


def test_with_no_supervisor_flash_attentions_refusal_ends_the_script_with_the_remedy(tmp_path):
    refusal = 'AssertionError("deterministic backward not supported on SM 12.0")'
    assert "Pass deterministic=False" in snippets.run(tmp_path, FLASH.format(refusal), expect=1).log


@pytest.mark.parametrize(
    ("options", "env", "expected"),
    [("", {}, "^NVLS,NVLSTree"), ("", {"NCCL_ALGO": "Ring"}, "Ring"), ("deterministic=False", {}, None)],
)
def test_nvls_is_decided_on_before_the_group_is_made(tmp_path, options, env, expected):
    text = f"""
        seen, plain = [], torch.distributed.init_process_group
        def join(*args, **more):
            seen.append(os.environ.get("NCCL_ALGO"))
            plain(*args, **more)
        torch.distributed.init_process_group = join
        resumer.start({options})
        print("SEEN", seen)
    """
    assert f"SEEN {[expected]}" in snippets.run(tmp_path, text, env=env).log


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
