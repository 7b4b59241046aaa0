"""A Transformers training with accumulated gradients, a warm-up and evaluations."""

import torch; import resumer
import transformers
from common import Noisy, hold, network, write_result


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, inputs, labels):
        return {"loss": (self.net(inputs) - labels).square().mean()}


class Holding(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 8:
            hold()


def collate(samples):
    return {"inputs": torch.stack(samples), "labels": torch.stack(samples).flip(1)}


transformers.set_seed(0)
model = Model()
arguments = transformers.TrainingArguments(
    per_device_train_batch_size=1,
    gradient_accumulation_steps=2,
    num_train_epochs=3,
    learning_rate=0.01,
    optim="adamw_torch_fused",
    warmup_steps=3,
    logging_steps=4,
    eval_strategy="steps",
    eval_steps=5,
    save_strategy="no",
    use_cpu=True,
    ddp_backend="gloo",
    disable_tqdm=True,
)
trainer = transformers.Trainer(
    model, arguments, collate, train_dataset=Noisy(), eval_dataset=Noisy(), callbacks=[Holding]
)
resumer.ported.trainer(trainer).train()
history = [(row["step"], row.get("loss"), row.get("eval_loss")) for row in trainer.state.log_history]
write_result(model.parameters(), history)
