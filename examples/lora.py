"""Train LoRA adapters over a base that is stored in FP8 only. It needs peft."""

import torch
from common import model_and_windows
from peft import LoraConfig, get_peft_model

import narrowcast as nc

base, windows = model_and_windows(__doc__, torch.bfloat16 if torch.cuda.is_available() else torch.float32)
model = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear"))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-4)
precision = nc.convert(model, "fp8_rowwise", optimizer=optimizer, narrow_frozen=True)

for batch in windows.to(base.device).split(2):
    loss = model(batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {loss.item():.3f}")
model.save_pretrained("runs/lora")
print(precision.report())
