"""DeepSpeed, FSDP, and tensor and pipeline parallelism: each the real library, on three or more ranks."""

import json

import pytest
import torch
from safetensors.torch import load_file

from resumer.cli.main import main
from tests.support import idioms, ranks

DEEPSPEED = """
    sys.path.append(f"{sys.prefix}/apart/site-packages")
    import deepspeed, accelerate
    # Accelerate looks for a GPU before it lets DeepSpeed have several ranks.
    accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_CPU)
    STAGE = int(os.environ.get("STAGE", 2))
    CONFIG = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 1.0,
        "zero_optimization": {
            "stage": STAGE, "reduce_bucket_size": 20, "allgather_bucket_size": 60,
            "stage3_param_persistence_threshold": 9, "stage3_prefetch_bucket_size": 20,
        },
    }
    def whole(model):
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            weights = {key: each.detach().clone() for key, each in model.named_parameters()}
        result(nn.ParameterList(each.float() for each in weights.values()))
        torch.save(weights, f"weights-{os.environ['RANK']}.pt")
"""
BY_ITSELF = """
    run = resumer.start(0, run_dir="run", every="3 steps")
    CONFIG["optimizer"] = {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}}
    CONFIG["scheduler"] = {"type": "WarmupLR", "params": {"warmup_num_steps": 9, "warmup_max_lr": 0.01}}
    CONFIG["bf16"] = {"enabled": STAGE != 1}
    engine, optimizer, _, scheduler = deepspeed.initialize(model=network(), config=CONFIG)
    loader, kind = batches(24), torch.float32 if STAGE == 1 else torch.bfloat16
    for epoch in run.epochs(4):
        for x, y in run.batches(loader):
            engine.backward((engine(x.to(kind)) - y).square().mean())
            engine.step()
            disturb(run)
    whole(engine.module)
"""
UNDER_ACCELERATE = """
    run = resumer.start(0, run_dir="run", every="3 steps")
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    accelerator = accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=CONFIG))
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, batches(60), scheduler)
    assert isinstance(model, deepspeed.DeepSpeedEngine) and len(loader) == 5
    for epoch in run.epochs(4):
        for x, y in run.batches(loader):
            with accelerator.accumulate(model):
                accelerator.backward((model(x) - y).square().mean())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            disturb(run)
    whole(model.module)
"""
TINY_LLAMA = """
    import transformers
    transformers.set_seed(0)
    sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    def llama():
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, attention_dropout=0.1, **sizes))
    class Disturb(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            disturb(run)
    ARGUMENTS = dict(
        output_dir="out", per_device_train_batch_size=4, max_steps=14, learning_rate=0.01, save_strategy="no",
        disable_tqdm=True, bf16=False,
    )
"""
UNDER_TRANSFORMERS = """
    arguments = transformers.TrainingArguments(**ARGUMENTS, gradient_accumulation_steps=2, deepspeed=CONFIG)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(16, (96, 6))]
    trainer = transformers.Trainer(llama(), arguments, train_dataset=rows, callbacks=[Disturb])
    run = resumer.transformers.attach(trainer, run_dir="run", every="3 steps")
    trainer.train()
    assert isinstance(trainer.model_wrapped, deepspeed.DeepSpeedEngine)
    whole(trainer.model)
"""
STACKS = {
    "by itself": BY_ITSELF,
    "under Accelerate": UNDER_ACCELERATE,
    "under Transformers": idioms.script(TINY_LLAMA, UNDER_TRANSFORMERS),
}
IN_CI = {("by itself", 3)}
CASES = [
    pytest.param(
        STACKS[name],
        stage,
        id=f"ZeRO {stage} {name}",
        marks=[] if (name, stage) in IN_CI else pytest.mark.long,
    )
    for name in STACKS
    for stage in (1, 2, 3)
]


def assert_exported(folder, parts=(0,)):
    assert main(["export", str(folder / "run"), "--to", str(folder / "export.safetensors")]) == 0
    exported = load_file(folder / "export.safetensors")
    expected = {
        key: each for rank in parts for key, each in torch.load(folder / f"weights-{rank}.pt").items()
    }
    assert expected and all(torch.equal(exported[key], each) for key, each in expected.items())


@pytest.mark.long
def test_without_the_engines_state_the_run_differs(tmp_path):
    off = "from resumer.integrations.deepspeed import EngineState; EngineState.set = lambda *_: None"
    idioms.assert_differs_without(off, tmp_path, idioms.script(DEEPSPEED, BY_ITSELF), 1, stops=[3])


@pytest.mark.parametrize(("text", "stage"), CASES)
def test_deepspeed(tmp_path, text, stage):
    idioms.assert_exact(tmp_path, idioms.script(DEEPSPEED, text), stops=[3], kills=[13], STAGE=str(stage))
    assert_exported(tmp_path / "stopped")


CPU_ADAM = """
    from unittest import mock
    from deepspeed.ops.adam import cpu_adam
    cpu_adam.CPUAdamBuilder = mock.Mock()  # It spares a compile.
    sys.modules["cpuinfo"] = mock.Mock(get_cpu_info=dict)
    run, model = resumer.start(0, run_dir="run"), network()
    optimizer = cpu_adam.DeepSpeedCPUAdam(model.parameters())
    optimizer.ds_opt_adam.adam_update = lambda *_, **__: None
    for x, y in run.batches(batches()):
        train(run, model, optimizer, x, y)
    result(model)
"""


def test_a_resumed_run_with_deepspeeds_cpu_adam_is_not_called_exact(tmp_path):
    stopped = idioms.run(tmp_path, idioms.script(DEEPSPEED, CPU_ADAM), 1, stops=[2])
    assert stopped.status.exact is None and "CPU Adam keeps running products" in stopped.unrestored


FSDP1 = """
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, ShardingStrategy
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy
    run = resumer.start(0, run_dir="run", every="3 steps")
    model = nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1d(7), nn.Dropout(0.1), nn.Linear(7, 1))
    wrapped = FSDP(model, device_id=torch.device("cpu"), auto_wrap_policy=ModuleWrapPolicy([nn.Linear]), {})
    optimizer, loader = torch.optim.AdamW(wrapped.parameters(), 0.01), batches(24)
    for epoch in run.epochs(3):
        for x, y in run.batches(loader):
            if run.batch % 2 == 0:
                with wrapped.no_sync():
                    (wrapped(x) - y).square().mean().backward()
            else:
                (wrapped(x) - y).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            disturb(run)
    with FSDP.summon_full_params(wrapped):
        weights = {{key: each.detach().clone() for key, each in wrapped.named_parameters()}}
        buffer = model[1].running_mean.tolist()
    torch.save(weights, f"weights-{{run.rank}}.pt")
    result(nn.ParameterList(weights.values()), buffer)
"""


@pytest.mark.parametrize(
    "options", ["", "use_orig_params=True, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP"]
)
@pytest.mark.long(from_case=1)
def test_fsdp1(tmp_path, options):
    idioms.assert_exact(tmp_path, FSDP1.format(options), stops=[3], kills=[11])
    assert_exported(tmp_path / "stopped")


def test_fsdp1_is_not_resized(tmp_path):
    script = idioms.write(tmp_path, FSDP1.format("").replace('every="3 steps"', 'resize="inexact"'))
    assert set(ranks.launch(script, 3, env={"STOPS": "[2]"}).codes) == {ranks.STOPPED}
    assert "split by rank, and cannot be resized" in ranks.launch(script, 2).log


MESH = """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
    run = resumer.start(0, run_dir="run", every="3 steps")
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
    class Noisy(Dataset):
        def __len__(self): return 32
        def __getitem__(self, index): return torch.randn(4) + index, torch.randn(1)
    sampler = torch.utils.data.DistributedSampler(Noisy(), 2, mesh["data"].get_local_rank())
    loader, seen = DataLoader(Noisy(), 4, sampler=sampler), []
    def finish(model):
        whole = lambda each: each.full_tensor() if hasattr(each, "full_tensor") else each
        torch.save({key: whole(each) for key, each in model.state_dict().items()}, f"weights-{run.rank}.pt")
        json.dump(seen, open(f"seen-{run.rank}", "w"))
        result(model, [each.tolist() for each in model.buffers()])
"""
TENSOR = """
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4), nn.Dropout(0.2), nn.Linear(4, 1))
    parallelize_module(model, mesh["model"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["data"])
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, foreach=False)
    for epoch in run.epochs(3):
        for x, y in run.batches(loader):
            seen.append([x.sum().item(), torch.rand(1).item()])
            train(run, model, optimizer, x, y)
    finish(model)
"""
PIPELINE = """
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
    layers = dict(a=nn.Linear(4, 8), b=nn.BatchNorm1d(8), c=nn.Dropout(0.2), d=nn.Linear(8, 8), e=nn.Linear(8, 1))
    place = mesh["model"].get_local_rank()
    model = nn.Sequential(collections.OrderedDict(list(layers.items())[3 * place : 3 * place + 3]))
    fully_shard(model, mesh=mesh["data"])
    stage = PipelineStage(model, place, 2, torch.device("cpu"), group=mesh["model"].get_group())
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for epoch in run.epochs(3):
        for x, y in run.batches(loader):
            seen.append(x.sum().item())
            optimizer.zero_grad()
            schedule.step(target=y) if place else schedule.step(x)
            optimizer.step()
            disturb(run)
    finish(model)
"""


@pytest.mark.long
@pytest.mark.parametrize(("text", "parts"), [(TENSOR, [0]), (PIPELINE, [0, 1])], ids=["tensor", "pipeline"])
def test_the_ranks_of_one_replica_keep_seeing_the_same(tmp_path, text, parts):
    idioms.assert_exact(tmp_path, idioms.script(MESH, text), 4, stops=[3], kills=[8])
    seen = [json.loads((tmp_path / f"stopped/seen-{rank}").read_text()) for rank in range(4)]
    assert seen[0] == seen[1] != seen[2] == seen[3]
    assert_exported(tmp_path / "stopped", parts)


HYBRID = """
    model = nn.Sequential(nn.Linear(4, 300), nn.Linear(300, 300), nn.Linear(300, 300), nn.Linear(300, 1))
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for step in run.steps(5):
        train(run, model, optimizer, torch.randn(4, 4), torch.randn(4, 1))
        optimizer.zero_grad()
    finish(model)
"""


@pytest.mark.long
def test_shards_that_replicas_share_are_stored_once(tmp_path):
    idioms.assert_exact(tmp_path, idioms.script(MESH, HYBRID), 4, stops=[2])
    state = 3 * sum(each.nbytes for each in torch.load(tmp_path / "stopped/weights-0.pt").values())
    sizes = [
        path.stat().st_size for path in (tmp_path / "stopped/run/checkpoints/step-000000005").glob("rank-*")
    ]
    assert state < sum(sizes) < 1.2 * state and max(sizes) < 0.4 * state
    assert_exported(tmp_path / "stopped")


FABRIC = """
    import lightning as L
    from lightning.fabric.strategies import ModelParallelStrategy
    from torch.distributed.fsdp import fully_shard
    def shard(model, mesh):
        return fully_shard(model, mesh=mesh["data_parallel"])
    fabric = L.Fabric(accelerator="cpu", devices=3, strategy={})
    fabric.launch()
    run = resumer.start(0, run_dir="run", every="3 steps")
    model = fabric.setup_module(network())
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), 0.01))
    loader = fabric.setup_dataloaders(batches(48))
    for epoch in run.epochs(3):
        for x, y in run.batches(loader):
            optimizer.param_groups[0]["lr"] = 0.01 / (1 + run.step)
            optimizer.zero_grad()
            fabric.backward((model(x) - y).square().mean())
            optimizer.step()
            disturb(run)
    result(model)
"""
LIGHTNING_FSDP2 = """
    import lightning as L
    from lightning.pytorch.strategies import ModelParallelStrategy
    from torch.distributed.fsdp import fully_shard
    keeper = resumer.lightning.Resumer(run_dir="run", every="3 steps")
    class Net(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()
        def configure_model(self):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])
        def training_step(self, batch):
            disturb(keeper.run)
            return (self.net(batch[0]) - batch[1]).square().mean()
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)
    L.seed_everything(0)
    L.Trainer(
        accelerator="cpu", devices=3, strategy=ModelParallelStrategy(3, 1), max_epochs=3, logger=False,
        enable_checkpointing=False, enable_progress_bar=False, callbacks=[keeper],
    ).fit(model := Net(), batches(48))
    result(model)
"""
LIGHTNING = {
    "Fabric with DDP": FABRIC.format('"ddp"'),
    "Fabric with FSDP2": FABRIC.format("ModelParallelStrategy(shard, 3, 1)"),
    "a Trainer with FSDP2": LIGHTNING_FSDP2,
}


FABRIC_FSDP1 = """
    import lightning as L
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
    strategy = L.fabric.strategies.FSDPStrategy(accelerator=L.fabric.accelerators.CPUAccelerator())
    L.fabric.connector._Connector._check_strategy_and_fallback = lambda _: None  # It wants GPUs for FSDP1.
    fabric = L.Fabric(devices=3, strategy=strategy)
    fabric.launch()
    run = resumer.start(0, run_dir="run", every="3 steps")
    model = fabric.setup_module(FSDP(network(), device_id=fabric.device, use_orig_params=True))
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), 0.01))
    for x, y in run.batches(fabric.setup_dataloaders(batches(144))):
        optimizer.zero_grad()
        fabric.backward((model(x) - y).square().mean())
        optimizer.step()
        disturb(run)
    with FSDP.summon_full_params(model._forward_module):
        weights = {key: each.detach().clone() for key, each in model._forward_module.named_parameters()}
    torch.save(weights, f"weights-{run.rank}.pt")
    result(nn.ParameterList(weights.values()))
"""


@pytest.mark.long
def test_fabric_with_fsdp1(tmp_path):
    idioms.assert_exact(tmp_path, FABRIC_FSDP1, stops=[3], kills=[8])
    assert_exported(tmp_path / "stopped")


@pytest.mark.parametrize("text", LIGHTNING.values(), ids=LIGHTNING)
@pytest.mark.long(from_case=1)
def test_lightning(tmp_path, text):
    idioms.assert_exact(tmp_path, text, stops=[3], kills=[8])


TRL = """
    import trl, datasets, tokenizers
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(["<pad>", "<eos>", *"abcdefghijklmn"])}, "<pad>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
    texts = [f"{a} {b} " for a in "abcdefgh" for b in "efghij"]
    ARGUMENTS.update(use_cpu=True, ddp_backend="gloo", max_steps=9, gradient_checkpointing=False)
    common = dict(processing_class=tokenizer, callbacks=[Disturb])
    rows = datasets.Dataset.from_dict
    if os.environ["KIND"] == "SFT":
        trainer = trl.SFTTrainer(llama(), trl.SFTConfig(**ARGUMENTS), train_dataset=rows({"text": texts}), **common)
    elif os.environ["KIND"] == "DPO":
        pairs = rows({"prompt": texts, "chosen": texts[::-1], "rejected": texts})
        trainer = trl.DPOTrainer(llama(), llama(), trl.DPOConfig(**ARGUMENTS), train_dataset=pairs, **common)
    else:
        config = trl.GRPOConfig(**ARGUMENTS, num_iterations=2, num_generations=2, max_completion_length=5)
        reward = lambda completions, **_: [float(each.count("a")) for each in completions]
        trainer = trl.GRPOTrainer(llama(), reward, config, train_dataset=rows({"prompt": texts}), **common)
    run = resumer.transformers.attach(trainer, run_dir="run", every="3 steps")
    trainer.train()
    result(trainer.model)
"""


@pytest.mark.parametrize(
    "kind", ["GRPO", *(pytest.param(each, marks=pytest.mark.long) for each in ("SFT", "DPO"))]
)
def test_trl(tmp_path, kind):
    idioms.assert_exact(tmp_path, idioms.script(TINY_LLAMA, TRL), stops=[3], kills=[8], KIND=kind)
