"""A Transformers training of a tiny GPT-2. The variable CASE holds the switches."""

import json
import os
import runpy
from pathlib import Path

import torch
import transformers
from toy import digest

import resumer

CASE = json.loads(os.environ["CASE"])
option = CASE.get

transformers.set_seed(0)
config = transformers.GPT2Config(
    vocab_size=50, n_positions=8, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
)
model = transformers.GPT2LMHeadModel(config)
if option("lora"):
    import peft

    model = peft.get_peft_model(
        model, peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True)
    )
rows = [{"input_ids": row, "labels": row} for row in torch.randint(50, (42, 8))]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (rows[index] for index in torch.randperm(42))


class Faulty(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        faults.after(run)


arguments = transformers.TrainingArguments(
    **{
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 3,
        "logging_steps": 3,
    },
    **{
        "use_cpu": True,
        "ddp_backend": "gloo",
        "save_strategy": "no",
        "disable_tqdm": True,
        "warmup_steps": 3,
    },
    **{"learning_rate": 0.01, "eval_strategy": "steps", "eval_steps": 5, **option("arguments", {})},
)
data = Stream() if option("data") == "stream" else rows
trainer = transformers.Trainer(
    model, arguments, train_dataset=data, eval_dataset=rows[:6], callbacks=[Faulty]
)
run = resumer.transformers.attach(trainer, run_dir=option("run_dir"))
faults = runpy.run_path(str(Path(__file__).with_name("faults.py")))["Faults"](CASE)
faults.started(run)
trainer.train()
history = [
    [row.get(key) for key in ("step", "epoch", "loss", "eval_loss")] for row in trainer.state.log_history[:-1]
]
(run.dir / f"final-{run.rank}").write_text(json.dumps([digest(model.state_dict()), history]))
if run.rank == 0:
    config.save_pretrained(run.dir / "pretrained")
