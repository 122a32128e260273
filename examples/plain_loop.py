"""Fine-tune in FP8 in a loop of your own, with FP8 moments."""

import torch
from common import model_and_windows

import narrowcast as nc

model, windows = model_and_windows(__doc__, torch.float32)
optimizer = nc.AdamW(model.parameters(), lr=5e-5, moments="fp8")
precision = nc.convert(model, "fp8_rowwise", optimizer=optimizer)

for batch in windows.to(model.device).split(2):
    with torch.autocast(model.device.type, torch.bfloat16, enabled=batch.is_cuda):
        loss = model(batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {loss.item():.3f}")
print(precision.report())
