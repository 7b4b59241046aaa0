"""Models that cannot load what they save, wrappers that the loop makes, and libraries' kinds of tensor."""

import pytest

from tests.support import idioms
from tests.support.marks import FRAMEWORKS
from tests.support.plain_loop import STEP, whole

APART = "sys.path.append(f'{sys.prefix}/kernels/site-packages')"

ODD_STATE = {
    "frozen weights are left out": "def state_dict(self): return {'3.bias': self[3].bias.data}",
    "it saves half precision": (
        "def state_dict(self): return {name: each.half() for name, each in super().state_dict().items()}"
    ),
    "it cannot load": "def load_state_dict(self, state): raise NotImplementedError",
}


@pytest.mark.parametrize("name", ODD_STATE)
@pytest.mark.long(from_case=1)
def test_a_model_with_a_state_dict_of_its_own_comes_back(tmp_path, name):
    set_up = f"""
        class Own(nn.Sequential):
            {ODD_STATE[name]}
        model = Own(*network())
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    """
    idioms.assert_exact(tmp_path, whole(set_up, STEP.format(1)), count=1, stops=[2, 5])


def test_a_tracked_object_whose_load_fails_comes_back(tmp_path):
    set_up = """
        class Meter:
            total = 0
            def state_dict(self): return {"total": self.total}
            def load_state_dict(self, state): self.total = state["totl"]
        run.track(meter=(meter := Meter()))
    """
    line = "meter.total += 1; " + STEP.format("meter.total")
    idioms.assert_exact(tmp_path, whole(set_up, line), count=1, stops=[2, 5])


LAYERS = {
    "4 bits": "bitsandbytes.nn.Linear4bit(64, 64, quant_type='nf4', compute_dtype=torch.float32).to('cpu')",
    "8 bits": "bitsandbytes.nn.Linear8bitLt(64, 64, has_fp16_weights=False).to('cpu')",
}


@pytest.mark.long
@pytest.mark.parametrize("name", LAYERS)
def test_a_quantized_layer_comes_back(tmp_path, name):
    set_up = f"""
        {APART}; import bitsandbytes
        model = nn.Sequential(nn.Linear(4, 64), {LAYERS[name]}.requires_grad_(False), nn.Linear(64, 1))
        optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
    """
    idioms.assert_exact(tmp_path, whole(set_up, STEP.format(1)), count=1, stops=[5])


@pytest.mark.parametrize("when", ["in the loop", "in the set-up"])
@pytest.mark.long
def test_torchaos_8_bit_moments_come_back(tmp_path, when):
    set_up = f"""
        {APART}; from torchao.optim import AdamW8bit
        torch.compile = lambda function, **_: function
        model = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 64), nn.Linear(64, 1))
        optimizer = AdamW8bit(model.parameters(), 0.01)
        if {when == "in the set-up"}:
            model(torch.ones(4)).backward(); optimizer.step()
    """
    text = whole(set_up, STEP.format(1)) + "print(type(optimizer.state[model[1].weight]['exp_avg']))"
    assert "OptimState8bit" in idioms.assert_exact(tmp_path, text, count=1, stops=[5]).logs[-1]


@pytest.mark.long
def test_numbas_generator_comes_back(tmp_path):
    set_up = f"""
        {APART}; import numba
        numba.njit(lambda: np.random.seed(0))()
        draw = numba.njit(lambda: np.random.randn())
    """
    idioms.assert_exact(tmp_path, whole(set_up, STEP.format("draw()")), count=1, stops=[5])


REWRAPPED = """
    run = resumer.start(0, run_dir="run", {options})
    net = nn.Sequential(nn.Linear(4, 8).requires_grad_(False), nn.BatchNorm1d(8), nn.Linear(8, 1))
    model = DDP(net)
    optimizer, loader = torch.optim.AdamW(net.parameters(), 0.01), batches()
    for epoch in run.epochs(3):
        if epoch == 1:
            model = DDP(net.requires_grad_(True), bucket_cap_mb=1e-4, {wrapper})
        for x, y in run.batches(loader):
            train(run, model, optimizer, x, y)
    result(model, net[1].running_mean.tolist())
"""


@pytest.mark.parametrize(
    ("options", "wrapper"),
    [("", "broadcast_buffers=False"), ("reduction='ordered'", "")],
    ids=["own", "ordered"],
)
@pytest.mark.long
def test_a_ddp_wrapper_that_the_loop_makes_comes_back(tmp_path, options, wrapper):
    idioms.assert_exact(tmp_path, REWRAPPED.format(options=options, wrapper=wrapper), stops=[6, 10])


def test_a_ddp_wrapper_that_only_a_library_held_stays_the_same_one(tmp_path):
    text = """
        import threading, types
        run = resumer.start(0, run_dir="run")
        trainer, loss, loader = threading.Thread(), types.SimpleNamespace(model=None), batches()
        trainer.wrapped = DDP(net := network())
        optimizer = torch.optim.AdamW(net.parameters(), 0.01)
        for x, y in run.batches(loader):
            loss.model = loss.model or trainer.wrapped
            train(run, loss.model, optimizer, x, y)
        result(net, loss.model is trainer.wrapped)
    """
    idioms.assert_exact(tmp_path, text, stops=[2])


def test_a_model_that_the_loop_compiles_is_named_before_any_stop(tmp_path):
    line = "fast = fast or [torch.compile(model, backend='eager')]; " + STEP.format(1)
    assert (
        "fast could not be restored" in idioms.run(tmp_path, whole("fast = None", line), count=1).unrestored
    )


@FRAMEWORKS
@pytest.mark.long
def test_a_tokenizers_settings_and_a_kept_encoding_come_back(tmp_path):
    set_up = """
        import tokenizers, transformers
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1}, "?"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?")
        last = tokenizer(["a", "a a"], padding=True)
    """
    line = STEP.format("(last.input_ids[0][0] + len(last.word_ids(1)))")
    line += "; last = tokenizer(['a', 'a ' * (2 + run.step)], padding=True, truncation=True, max_length=99)"
    line += "\n        if run.step == 2: tokenizer.padding_side = 'left'"
    idioms.assert_exact(tmp_path, whole(set_up, line), count=1, stops=[5])
