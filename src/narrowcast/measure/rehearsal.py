"""A `base` body's forward and backward pass on the meta device: real shapes and layouts, and no data.

PyTorch's shape checks reject the layouts that cuBLAS would, and anything that reads a value fails, so a rehearsal
that ends has had no host sync.
"""

from dataclasses import dataclass

import torch

from narrowcast.backends.cuda.launch import Launch, recorded_launches
from narrowcast.contract.bodies import BODIES
from narrowcast.contract.settings import Values
from narrowcast.hardware import Device
from narrowcast.measure.synthetic import synthetic_contract
from narrowcast.models.decoder import Decoder

# Triton specialises on sizes that are multiples of 16, so the others are other code.
_ODD = {"sequence": 2047, "microbatch": 1}


@dataclass(frozen=True)
class Rehearsal:
    name: str
    settings: Values

    def run(self, device: Device) -> list[Launch]:
        contract = synthetic_contract({"size": "base", "layers": 1, "compile": False} | self.settings, device)
        shape = (contract.schedule.microbatch, contract.schedule.sequence + 1)
        with recorded_launches() as launches:
            Decoder(contract)(torch.empty(shape, dtype=torch.int64, device="meta"))[1].backward()
        return launches


REHEARSALS = [
    *(Rehearsal(body, {"body": body}) for body in BODIES),
    *(Rehearsal(f"{body}_odd", {"body": body} | _ODD) for body in ("edge", "ai", "moe")),
    *(Rehearsal(f"moe_{name}", {"body": "moe", "linear": name}) for name in ("fp32", "bf16", "fp8", "fp8_unscaled")),
]
