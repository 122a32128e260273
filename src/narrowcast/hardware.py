"""What a device runs natively, and why not the rest."""

from dataclasses import dataclass

from narrowcast.attentions import AttentionKind
from narrowcast.casts import ROW, Cast
from narrowcast.errors import InputError, one_of
from narrowcast.formats import BF16, E2M1, E4M3, E5M2, FP16
from narrowcast.gpus import gpu_of
from narrowcast.recipes import Recipe

BACKENDS = ("auto", "native", "emulated")
FP8_CAPABILITY, MX_CAPABILITY = (8, 9), (10, 0)
MICROSCALED = ("mxfp8", "mxfp4", "nvfp4")
EMULATED_SINCE = "emulated, since "


def matmul_kind(a: Cast, b: Cast) -> str | None:
    """Which native matmul takes these two operands, if any does. Rounding and rotation are the cast's business."""
    narrow = [cast for cast in (a, b) if cast.element.narrow]
    if not narrow:
        return "wide"
    if len(narrow) == 1:
        return "mixed" if narrow[0].per_tensor_fp8 else None
    if a.per_tensor_fp8 and b.per_tensor_fp8:
        return None if a.element == b.element == E5M2 else "tensor"
    fp8, fp4 = a.element.bits == 8 and b.element == E4M3, a.element == b.element == E2M1
    scales, length = {a.scale, b.scale}, a.block[1] if a.block[1] == b.block[1] else None
    kinds = {
        "row": fp8 and scales <= {"fp32", "pow2"} and a.block == b.block == ROW,
        "square": fp8 and scales <= {"fp32", "pow2"} and length == b.block[0] == 128,
        "block": fp8 and scales <= {"fp32", "pow2"} and length == 128,
        "mxfp8": fp8 and scales <= {"e8m0", "e8m0_floor"} and length == 32,
        "mxfp4": fp4 and scales <= {"e8m0", "e8m0_floor"} and length == 32,
        "nvfp4": fp4 and scales <= {"e4m3", "e4m3_two_level"} and length == 16,
    }
    return next((kind for kind, fits in kinds.items() if fits), None)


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
        gpu = gpu_of(self.model)
        return None if gpu is None else gpu.teraflops[0] * 1e12

    def why_not_recipe(self, recipe: Recipe) -> str | None:
        """Why `recipe` has no native path here; None if it has one."""
        return next(filter(None, (self._why_not_matmul(a, b) for a, b in recipe.matmuls.values())), None)

    def why_not_attention(self, kind: AttentionKind) -> str | None:
        """Why this attention has no native path here; None if it has one."""
        if kind.capabilities is None:
            return None
        if self.capability is None or self.capability[0] not in kind.capabilities:
            wanted = " or ".join(f"{major}.x" for major in kind.capabilities)
            return f"the {kind.name} kernel needs an NVIDIA GPU of compute capability {wanted}"
        return self._why_no_kernels()

    def _why_not_matmul(self, a: Cast, b: Cast) -> str | None:
        kind, elements = matmul_kind(a, b), (a.element, b.element)
        if kind is None:
            return f"narrowcast has no native matmul of {a.label} by {b.label}"
        if BF16 in elements and not self.bf16:
            return "this device has no BF16 matmul instructions"
        if FP16 in elements and not self.is_gpu:
            return "narrowcast multiplies FP16 natively on a GPU only"
        if kind == "wide":
            return None
        name, (major, minor) = (kind.upper(), MX_CAPABILITY) if kind in MICROSCALED else ("FP8", FP8_CAPABILITY)
        if self.capability is None or self.capability < (major, minor):
            return f"{name} matmuls need an NVIDIA GPU of compute capability {major}.{minor} or later"
        if kind in MICROSCALED and self.capability[0] != 10 and self.capability != (12, 0):
            return f"the {name} kernels are built for compute capabilities 10.x and 12.0 only"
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
