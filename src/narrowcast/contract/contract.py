"""The contract: all that decides a run, frozen, and the hash that is its identity."""

from typing import Any

from pydantic import Field

from narrowcast.contract.settings import (
    GROUPS,
    Adam,
    Control,
    Group,
    Inputs,
    Numerics,
    Schedule,
    Shape,
    Validity,
    Values,
)
from narrowcast.hardware import Device
from narrowcast.sites import Site
from narrowcast.storage import digest


class Content(Group):
    """The inputs by what they hold, wherever they lie."""

    dataset: str
    """The identity of the token stream."""
    tokens: int
    tokenizer: str
    """`bytes`, or the SHA-256 of the tokenizer's definition."""
    vocab: int
    stages: dict[int, str] = Field(default_factory=dict)
    """The identities of the streams that stages name for themselves."""
    parent: str | None = None
    """The SHA-256 of the weights that the run starts from."""


class Contract(Group):
    body: str
    size: str
    profile: str
    model: Shape
    precision: Numerics
    optimizer: Adam
    schedule: Schedule
    inputs: Inputs
    content: Content
    validity: Validity
    control: Control
    device: Device
    sites: tuple[Site, ...]
    attention_backend: str
    attention_reason: str
    sources: dict[str, str]

    @property
    def settings(self) -> Values:
        """Every key of the config file, with the value that it took."""
        values = {"body": self.body, "size": self.size, "profile": self.profile}
        for group in GROUPS:
            values |= getattr(self, group).model_dump(mode="json")
        return values

    @property
    def narrow_stream(self) -> bool:
        """Whether activations between the matmuls are BF16. On a CPU, norms and attention are faster in FP32."""
        return self.device.is_gpu and self.device.bf16 and self.precision.linear != "fp32"

    @property
    def terms(self) -> dict[str, Any]:
        """What decides the training. Names, paths and placement do not, nor by which rule a site got its recipe."""
        return {
            "model": self.model.model_dump(mode="json"),
            "recipes": {site.name: site.recipe for site in self.sites},
            "precision": self.precision.model_dump(mode="json", include={"attention", "cache_weights"}),
            "optimizer": self.optimizer.model_dump(mode="json"),
            "schedule": self.schedule.model_dump(mode="json"),
            "holdout": self.inputs.model_dump(mode="json", include={"holdout", "holdout_tokens"}),
            "content": self.content.model_dump(mode="json"),
        }

    @property
    def identity(self) -> str:
        return digest(self.terms)
