"""One callback in a Hugging Face Trainer. Needs the `transformers` extra."""

from training_loop import batches
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

import normprobe
from normprobe.integrations.huggingface import ProbeCallback

set_seed(0)
config = LlamaConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=4,
    num_attention_heads=4,
)
data = [{"input_ids": row, "labels": row} for ids, _ in batches(40) for row in ids]
arguments = TrainingArguments(
    "runs/trainer/checkpoints",
    max_steps=20,
    gradient_accumulation_steps=2,
    learning_rate=1e-3,
    report_to=[],
)

callback = ProbeCallback(out="runs/trainer")
Trainer(LlamaForCausalLM(config), arguments, train_dataset=data, callbacks=[callback]).train()
print(normprobe.write_report(callback.run, "runs/trainer"))
