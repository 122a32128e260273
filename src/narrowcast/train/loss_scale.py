"""Dynamic loss scaling, for recipes with FP16 gradients. The constants are those of PyTorch's GradScaler."""

from dataclasses import dataclass

_GROWTH_INTERVAL = 2000


@dataclass(frozen=True)
class LossScale:
    value: float = 2.0**16
    steady: int = 0
    """Steps since it last changed."""

    @property
    def can_shrink(self) -> bool:
        """At 1 the scale is no longer to blame for an overflow."""
        return self.value > 1

    def after(self, overflow: bool) -> "LossScale":
        if overflow:
            return LossScale(self.value / 2)
        return (
            LossScale(self.value * 2) if self.steady + 1 == _GROWTH_INTERVAL else LossScale(self.value, self.steady + 1)
        )
