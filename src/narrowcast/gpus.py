"""GPUs by their data sheets: dense rates, without sparsity."""

from collections.abc import Mapping
from dataclasses import dataclass

from narrowcast.errors import one_of
from narrowcast.recipes import Recipe


@dataclass(frozen=True)
class Gpu:
    name: str
    model: str
    """A part of the name that the driver gives it."""
    capability: tuple[int, int] | None
    """NVIDIA's, for the generations that narrowcast has kernels for."""
    teraflops: tuple[float, ...]
    """In 16, 8 and 4 bits, as far as it has them."""
    memory_gb: float
    terabytes_a_second: float
    link_gb_a_second: float
    """To the other GPUs of its machine, in one direction."""
    watts: float | None
    reached: tuple[float, float] = (0.80, 0.71)
    """The share of the peak that the best measured matmul has, wide and narrow. The default is the H100's."""
    note: str = ""

    def peak(self, bits: int) -> float:
        """FLOP/s. FP6 runs at FP8's rate. FP32 has no tensor cores, and is taken as a sixteenth of BF16."""
        return 1e12 * (self.teraflops[0] / 16 if bits > 16 else self.teraflops[(bits <= 8) + (bits <= 4)])

    def has(self, recipe: Recipe) -> bool:
        """Whether the hardware has its formats. The MX formats and FP6 came with FP4."""
        narrow = [cast for cast in recipe.casts.values() if cast.element.narrow]
        microscaled = any(cast.element.bits < 8 or cast.scale.startswith(("e8m0", "e4m3")) for cast in narrow)
        return len(self.teraflops) > bool(narrow) + microscaled


_PCIE, _BLACKWELL = 32, (0.78, 0.76)
# From the vendors' sheets and the measurements collected in stas00/ml-engineering. The first match of a model counts.
GPUS = {
    row.name: row
    for row in (
        Gpu("a100", "A100", (8, 0), (312,), 80, 2.0, 300, 400, (0.87, 0.87)),
        Gpu("l40s", "L40S", (8, 9), (362, 733), 48, 0.86, _PCIE, 350),
        Gpu("rtx4090", "RTX 4090", (8, 9), (165, 330), 24, 1.01, _PCIE, 450),
        Gpu("h100", "H100 80GB HBM3", (9, 0), (989, 1979), 80, 3.35, 450, 700),
        Gpu("h100-pcie", "H100 PCIe", (9, 0), (756, 1513), 80, 2.0, 300, 350, note="its link and power are unchecked"),
        Gpu("h800", "H800", (9, 0), (989, 1979), 80, 3.35, 200, 700, note="taken to be an H100 with a slower link"),
        Gpu("h200", "H200", (9, 0), (989, 1979), 141, 4.8, 450, 700),
        Gpu("gb200", "GB200", (10, 0), (2500, 5000, 10000), 186, 8.0, 900, 1200, _BLACKWELL),
        Gpu("b200", "B200", (10, 0), (2250, 4500, 9000), 180, 8.0, 900, 1000, _BLACKWELL),
        Gpu("b300", "B300", (10, 3), (2250, 4500, 14000), 288, 8.0, 900, 1000, _BLACKWELL, "sources differ on its FP4"),
        Gpu("rtx5090", "RTX 5090", (12, 0), (210, 419, 1676), 32, 1.79, 2 * _PCIE, 575),
        Gpu("mi300x", "MI300X", None, (1307, 2614), 192, 5.3, 448, 750, (0.51, 0.51), "its FP8 is the FNUZ variant"),
        Gpu("rubin", "Rubin", None, (4000, 17500, 35000), 288, 22.0, 1800, None, _BLACKWELL, "announced only"),
    )
}
_LESSER_PARTS = ("NVL", "MIG", "Laptop", "RTX A", "H800 PCIe")


def gpu_named(name: str, known: Mapping[str, Gpu] = GPUS) -> Gpu:
    return known[one_of("GPU", name.strip().lower() if isinstance(name, str) else name, known)]


def gpu_of(model: str, known: Mapping[str, Gpu] = GPUS) -> Gpu | None:
    """The row for a device's name, if it has one."""
    lesser = any(word in model for word in _LESSER_PARTS)
    return None if lesser else next((gpu for gpu in known.values() if gpu.model in model), None)
