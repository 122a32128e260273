"""Fine-tune in FP8 with transformers' Trainer. Its checkpoints keep the scale histories."""

import torch
from common import model_and_windows
from transformers import Trainer, TrainingArguments

import narrowcast as nc

model, windows = model_and_windows(__doc__, torch.float32)
precision = nc.convert(model, "fp8_delayed")

arguments = TrainingArguments(
    "runs/trainer", per_device_train_batch_size=2, num_train_epochs=1, bf16=torch.cuda.is_available(), logging_steps=1
)
rows = [{"input_ids": window, "labels": window} for window in windows]
Trainer(model, arguments, train_dataset=rows, callbacks=[precision.callback()]).train()
print(precision.report())
