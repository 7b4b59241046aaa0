"""Stops, kills and background saves change nothing on a GPU."""

import importlib.util

import pytest

from tests.gpu.machine import GPUS, LAYOUTS, MOCK, SET_UP
from tests.support import idioms, toy
from tests.support.slurm import finish, preempt

PLAIN = "loop(*start(prove=True))"
SCRIPTS = {
    "fused AdamW": PLAIN,
    "ordered reduction": "loop(*start(reduction='ordered'))",
    "autocast and a scaler": """
        run, model, optimizer, loader = start()
        scaler = torch.amp.GradScaler(growth_interval=2)
        ahead = torch.randn(4, 4, device=run.device)
        run.track(model=model, optimizer=optimizer, scaler=scaler)
        run.track_variables()
        for step in run.steps(8):
            with torch.autocast("cuda", torch.float16):
                loss = model(ahead).float().square().mean()
            ahead = torch.randn(4, 4, device=run.device)
            scaler.scale(loss * (float("inf") if step == 3 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            run.log(loss=loss)
            disturb(run)
        result(model, scaler.get_scale())
    """,
    "a default device": """
        run, model, optimizer, _ = start()
        torch.set_default_device(run.device)
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(8):
            train(run, model, optimizer, torch.randn(4, 4), torch.randn(4, 1))
        result(model)
    """,
}
LOGICAL = """
    run, model, optimizer, _ = start(logical_ranks=4)
    own, loader = {"noise": torch.zeros(4, device=run.device)}, batches(64)
    run.track(model=model, optimizer=optimizer)
    run.track_per_rank(own=own)
    run.ignore("x", "y")  # In a script with `exec`, every variable may be read again.
    for epoch in run.epochs(2):
        for shares in run.batches(loader, elastic=True):
            optimizer.zero_grad()
            for x, y in shares:
                own["noise"] = own["noise"] + torch.randn(4, device=run.device)
                (model(x.to(run.device) + own["noise"]) - y.to(run.device)).square().mean().backward()
            optimizer.step()
            disturb(run)
    if run.rank == 0: result(model)
"""
LIGHTNING = """
    import lightning as L
    keeper = resumer.lightning.Resumer(run_dir="run", deterministic=True, every="2 steps")

    class Net(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()
        def training_step(self, batch):
            assert keeper.run.device == self.device
            disturb(keeper.run)
            self.log("loss", loss := (self.net(batch[0]) - batch[1]).square().mean(), on_epoch=True)
            return loss
        def configure_optimizers(self): return torch.optim.AdamW(self.parameters(), 0.01)

    L.seed_everything(0)
    count = int(os.environ["WORLD_SIZE"])
    L.Trainer(
        accelerator="cuda", strategy="ddp", devices=list(range(count))[::-1], precision="16-mixed", max_epochs=2,
        logger=False, enable_checkpointing=False, enable_progress_bar=False, callbacks=[keeper],
    ).fit(model := Net(), batches(16 * count))
    result(model)
"""
RNN = """
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.LSTM(4, 8, 2, dropout=0.3)
        def forward(self, x): return self.rnn(x[:, None])[0].sum(2)

    run, loader = start(deterministic={}, every=os.environ.get("EVERY", "never"))[::3]
    model = Recurrent().to(run.device)
    loop(run, model, torch.optim.AdamW(model.parameters()), loader)
"""


@pytest.mark.parametrize(("count", "before"), LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("text", SCRIPTS.values(), ids=SCRIPTS)
def test_a_stop_and_a_kill_change_nothing(tmp_path, text, count, before):
    stopped = idioms.assert_exact(tmp_path, idioms.script(SET_UP, before, text), count, stops=[3], kills=[7])
    assert "was not saved" not in "".join(stopped.logs)
    assert (tmp_path / "stopped/run/metrics.jsonl").read_text() == (
        tmp_path / "calm/run/metrics.jsonl"
    ).read_text()


def test_without_the_gpus_generator_the_run_differs(tmp_path):
    off = "from resumer.training.state import randomness as r; r.OfProcess.get = lambda self: r.GLOBAL"
    idioms.assert_differs_without(off, tmp_path, idioms.script(SET_UP, PLAIN), 1, stops=[3])


def test_logical_ranks_end_the_same_on_another_number_of_processes(tmp_path):
    text = idioms.script(SET_UP, LOGICAL)
    calm = idioms.run(tmp_path / "calm", text, 1)
    stopped = idioms.run(tmp_path / "stopped", text, [1, min(GPUS, 3), 1], stops=[3, 6])
    assert (stopped.results, stopped.status.exact) == (calm.results, True)


def test_lightning_keeps_the_gpus_that_it_chose(tmp_path):
    if not importlib.util.find_spec("lightning"):
        pytest.skip("Lightning is not installed")
    idioms.assert_exact(tmp_path, idioms.script(LIGHTNING), min(GPUS, 3), stops=[3, 6])


def test_a_compiled_model(tmp_path):
    text = f"""
        run, model, optimizer, loader = start()
        model = torch.compile(model, dynamic=False, backend="{"eager" if MOCK else "inductor"}")
        loop(run, model, optimizer, loader)
    """
    idioms.assert_exact(tmp_path, idioms.script(SET_UP, text), min(GPUS, 3), stops=[3])


def test_rnn_dropout_is_exact_under_deterministic_kernels(tmp_path):
    idioms.assert_exact(tmp_path, idioms.script(SET_UP, RNN.format(True)), 1, stops=[3])


def test_otherwise_saving_leaves_it_alone_and_a_resume_is_not_called_exact(tmp_path):
    text = idioms.script(SET_UP, RNN.format(False))
    calm, stopped = idioms.both(tmp_path, text, 1, stops=[3])
    assert idioms.run(tmp_path / "saving", text, 1, EVERY="1 steps").results == calm.results
    assert "cannot be saved" in calm.logs[0]
    assert stopped.results != calm.results and stopped.status.exact is False


OWN_CUDA = """
import os, signal, torch, resumer
run = resumer.start(0, deterministic=True)
model, total = torch.nn.Linear(4, 4).cuda(), torch.zeros(4).cuda()
run.track(model=model)
run.track_variables()
for step in run.steps(6):
    total = total + torch.nn.functional.dropout(model(torch.ones(4).cuda())).detach()
    if step == 2 and os.environ["STOP"] == "yes": signal.raise_signal(signal.SIGUSR1)
(run.dir / "total").write_text(f"{run.device} {total.tolist()}")
"""


def test_a_script_that_calls_cuda_in_a_job_with_no_gpus_keeps_its_generator(project):
    (project.folder / "own.py").write_text(OWN_CUDA)
    for name, stop in (("calm", "no"), ("job", "yes")):
        project.job(script="own.py", procs_per_node=1, name=name, env={"STOP": stop}).submit()
    assert (project.reasons(), project.status()["exact"]) == (["preempted", "completed"], True)
    assert (project.run.path / "total").read_text() == (project.folder / "runs/calm/total").read_text()


@pytest.mark.mock
def test_a_preemption_on_two_nodes(lab):
    case = {"hold": [5], "length": 64, "width": 192, "scaler": True, "bf16": "autocast", "batchnorm": True}
    lab.job(case, nodes=2, gpus_per_node=2, checkpoint={"every": "2 steps"})
    lab.submit()
    lab.holding(5, 4)
    preempt(lab)
    finish(lab)
    assert lab.reasons() == ["preempted", "completed"]
    lab.assert_identical(4)
    assert toy.steps_saved(lab.run.path)[-1] == 12


ATTENTION = """
    run = resumer.start(0, run_dir="run", deterministic=True, every="3 steps")
    model = nn.TransformerEncoderLayer(128, 2, 256, batch_first=True).to(run.device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, capturable=True)
    x = torch.zeros(4, 256, 128, device=run.device)
    def step(forward=model):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = forward(x).square().mean()
        loss.backward()
        optimizer.step()
    {}
    for _ in run.steps(24):
        x.normal_()
        step()
        disturb(run)
    result(model)
"""
IN_A_GRAPH = """
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    step = graph.replay
"""
ONLY_ON_A_GPU = {
    "fused attention": "",
    "a whole step in a CUDA graph": IN_A_GRAPH,
    "reduce-overhead": "step.__defaults__ = (torch.compile(model, mode='reduce-overhead', dynamic=False),)",
}


@pytest.mark.skipif(MOCK, reason="the fixture has no such kernels")
@pytest.mark.parametrize("lines", ONLY_ON_A_GPU.values(), ids=ONLY_ON_A_GPU)
def test_real_kernels(tmp_path, lines):
    stopped = idioms.assert_exact(tmp_path, ATTENTION.format(lines), 1, stops=[7], kills=[20])
    assert "was not saved" not in "".join(stopped.logs)


PREFETCHING = """
    class AheadOnTheGpu:
        def __init__(self, loader): self.loader = loader
        def __len__(self): return len(self.loader)
        def __iter__(self):
            ready = None
            for x, y in self.loader:
                following = x.to(run.device) + torch.randn(4, 4, device=run.device), y
                if ready: yield ready
                ready = following
            yield ready
    torch.backends.cudnn.benchmark = True
    run, model, optimizer, loader = start(deterministic=None)
    torch.backends.cudnn.benchmark = True
    loop(run, model, optimizer, AheadOnTheGpu(loader))
    assert not torch.backends.cudnn.benchmark
"""


def test_a_loader_that_augments_on_the_gpu_one_batch_ahead(tmp_path):
    idioms.assert_exact(tmp_path, idioms.script(SET_UP, PREFETCHING), 1, stops=[2, 6])
