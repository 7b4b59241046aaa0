# Downloads the model from huggingface.co. For LoRA: --set args=--lora (it needs the peft package).
script: with_transformers.py
procs_per_node: 3
