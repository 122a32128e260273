"""What a device runs natively, and why not the rest."""

from dataclasses import dataclass

from narrowcast.errors import InputError, one_of
from narrowcast.formats import BF16, E4M3, E5M2, FP32, Format
from narrowcast.recipes import AttentionKind, Recipe

BACKENDS = ("auto", "native", "emulated")
FP8_CAPABILITY = (8, 9)
EMULATED_SINCE = "emulated, since "

# Dense BF16 TFLOP/s from NVIDIA's data sheets, by a part of the device's name. The first match counts.
_PEAKS = {
    "GB200": 2500, "B200": 2250, "B300": 2250, "H100 PCIe": 756, "H100 80GB HBM3": 989, "H200": 989,
    "A100": 312, "L40S": 362, "RTX 4090": 165, "RTX 5090": 210,
}  # fmt: skip
_LESSER_PARTS = ("NVL", "MIG", "Laptop", "RTX A")


@dataclass(frozen=True)
class Device:
    name: str
    """As torch spells it: `cpu`, `cuda:1`."""
    model: str
    bf16: bool
    """Whether it multiplies BF16 in hardware."""
    capability: tuple[int, int] | None = None
    """An NVIDIA GPU's compute capability."""
    triton: bool = False
    memory: int = 0

    @property
    def is_gpu(self) -> bool:
        return self.name != "cpu"

    @property
    def peak_flops(self) -> float | None:
        """In dense BF16, if this model is known."""
        if any(word in self.model for word in _LESSER_PARTS):
            return None
        return next((tera * 1e12 for name, tera in _PEAKS.items() if name in self.model), None)

    def why_not_recipe(self, recipe: Recipe) -> str | None:
        """Why `recipe` has no native path here; None if it has one."""
        return next(filter(None, map(self._why_not_format, recipe.elements)), None)

    def why_not_attention(self, kind: AttentionKind) -> str | None:
        """Why this attention has no native path here; None if it has one."""
        if kind.capabilities is None:
            return None
        if self.capability is None or self.capability[0] not in kind.capabilities:
            wanted = " or ".join(f"{major}.x" for major in kind.capabilities)
            return f"the {kind.name} kernel needs an NVIDIA GPU of compute capability {wanted}"
        return self._why_no_kernels()

    def _why_not_format(self, element: Format) -> str | None:
        if element == FP32:
            return None
        if element == BF16:
            return None if self.bf16 else "this device has no BF16 matmul instructions"
        if element not in (E4M3, E5M2):
            return f"narrowcast has no native {element.name} matmul"
        if self.capability is None or self.capability < FP8_CAPABILITY:
            return "FP8 matmuls need an NVIDIA GPU of compute capability 8.9 or later"
        return self._why_no_kernels()

    def _why_no_kernels(self) -> str | None:
        return None if self.triton else "Triton is not installed"


def choose_backend(requested: str, path: str, why_not: str | None) -> tuple[str, str]:
    """The backend for a recipe or attention called `path`, and the reason if that is an emulation not asked for."""
    if one_of("backend", requested, BACKENDS) == "emulated":
        return "emulated", ""
    if why_not is None:
        return "native", ""
    if requested == "native":
        raise InputError(f"{path} cannot run natively here: {why_not}. Use backend auto or emulated to emulate it.")
    return "emulated", EMULATED_SINCE + why_not


@dataclass(frozen=True)
class Target:
    """A GPU generation that kernels can be compiled for without one being present."""

    name: str
    generation: str
    capability: tuple[int, int]
    shared_bytes: int
    """The most shared memory that one block of threads can have."""

    @property
    def device(self) -> Device:
        return Device("meta", self.generation, bf16=True, capability=self.capability, triton=True)


TARGETS = {
    row.name: row
    for row in (
        Target("sm_80", "Ampere", (8, 0), 163 * 1024),
        Target("sm_89", "Ada", (8, 9), 99 * 1024),
        Target("sm_90", "Hopper", (9, 0), 227 * 1024),
        Target("sm_100", "Blackwell", (10, 0), 227 * 1024),
        Target("sm_120", "Blackwell (RTX)", (12, 0), 99 * 1024),
    )
}
