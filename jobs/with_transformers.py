"""Fine-tune distilgpt2 on Python's help texts. `attach` is the one added line."""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import resumer

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--lora", action="store_true")
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()

set_seed(0)
tokenizer, model = AutoTokenizer.from_pretrained(args.model), AutoModelForCausalLM.from_pretrained(args.model)
if args.lora:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.05, fan_in_fan_out=True))
tokens = tokenizer("".join(topics[name] for name in sorted(topics))[:50_000], verbose=False)["input_ids"]
rows = torch.tensor(tokens[: len(tokens) // 32 * 32]).view(-1, 32)

on_cpu = not torch.cuda.is_available()
arguments = TrainingArguments(
    max_steps=args.steps,
    per_device_train_batch_size=2,
    learning_rate=1e-3 if args.lora else 5e-5,
    logging_steps=5,
    save_strategy="no",
    disable_tqdm=True,
    use_cpu=on_cpu,
    ddp_backend="gloo" if on_cpu else None,
)
trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
resumer.transformers.attach(trainer)
trainer.train()
