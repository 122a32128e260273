"""GPUs by their data sheets: dense rates, without sparsity."""

from dataclasses import dataclass

from narrowcast.errors import one_of


@dataclass(frozen=True)
class Gpu:
    name: str
    model: str
    """A part of the name that the driver gives it."""
    capability: tuple[int, int]
    teraflops: tuple[float, ...]
    """In 16, 8 and 4 bits, as far as it has them."""
    terabytes_a_second: float
    reached: tuple[float, float] = (0.80, 0.71)
    """The share of the peak that the best measured matmul has, wide and narrow. The default is the H100's."""


# From the vendor's sheets and the measurements collected in stas00/ml-engineering. The first match of a model counts.
GPUS = {
    row.name: row
    for row in (
        Gpu("a100", "A100", (8, 0), (312,), 2.0, (0.87, 0.87)),
        Gpu("l40s", "L40S", (8, 9), (362, 733), 0.86),
        Gpu("rtx4090", "RTX 4090", (8, 9), (165, 330), 1.01),
        Gpu("h100", "H100 80GB HBM3", (9, 0), (989, 1979), 3.35),
        Gpu("h100-pcie", "H100 PCIe", (9, 0), (756, 1513), 2.0),
        Gpu("h200", "H200", (9, 0), (989, 1979), 4.8),
        Gpu("gb200", "GB200", (10, 0), (2500, 5000, 10000), 8.0, (0.78, 0.76)),
        Gpu("b200", "B200", (10, 0), (2250, 4500, 9000), 8.0, (0.78, 0.76)),
        Gpu("b300", "B300", (10, 3), (2250, 4500, 14000), 8.0, (0.78, 0.76)),
        Gpu("rtx5090", "RTX 5090", (12, 0), (210, 419, 1676), 1.79),
    )
}
_LESSER_PARTS = ("NVL", "MIG", "Laptop", "RTX A")


def gpu_named(name: str) -> Gpu:
    return GPUS[one_of("GPU", name.lower() if isinstance(name, str) else name, GPUS)]


def gpu_of(model: str) -> Gpu | None:
    """The row for a device's name, if it has one."""
    lesser = any(word in model for word in _LESSER_PARTS)
    return None if lesser else next((gpu for gpu in GPUS.values() if gpu.model in model), None)
