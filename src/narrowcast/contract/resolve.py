"""The resolver. It is pure: the device, the inputs' content and any promoted policy are its arguments."""

from collections.abc import Iterator

from narrowcast.contract.bodies import PROFILES, Profile
from narrowcast.contract.contract import Content, Contract
from narrowcast.contract.layers import Layer, merge
from narrowcast.contract.layout import matmul_weights
from narrowcast.contract.request import Request
from narrowcast.contract.settings import Adam, Control, Inputs, Numerics, Schedule, Shape, Validity
from narrowcast.errors import InputError
from narrowcast.hardware import Device, choose_backend
from narrowcast.recipes import attention_named
from narrowcast.sites import HEAD_REASON, ROUTER_REASON, Choice, Site, first_match, idle_rules


def resolve(request: Request, device: Device, content: Content, policy: Layer | None = None) -> Contract:
    merged = merge(request, device, policy)
    body = merged.values["body"]
    model = merged.group(Shape, vocab=content.vocab)
    precision, control = merged.group(Numerics), merged.group(Control)
    if model.vocab < content.vocab:
        raise InputError(f"vocab is {model.vocab}, but the tokenizer has {content.vocab} tokens. Raise it or unset it.")

    attention = attention_named(precision.attention)
    if attention.head_dims is not None and model.head_dim not in attention.head_dims:
        takes = " or ".join(map(str, attention.head_dims))
        raise InputError(
            f"{body} has head_dim {model.head_dim}; {attention.name} takes {takes}. Use --attention flash."
        )
    sites = tuple(_sites(model, precision, device, control.backend))
    attention_backend, attention_reason = _attention_backend(precision, device, control.backend)

    pair = Profile(precision.linear, precision.attention)
    contract = Contract(
        body=body,
        size=merged.values["size"],
        profile=next((name for name, profile in PROFILES.items() if profile == pair), "custom"),
        model=model,
        precision=precision,
        optimizer=merged.group(Adam),
        schedule=merged.group(Schedule),
        inputs=merged.group(Inputs),
        content=content,
        validity=merged.group(Validity),
        control=control,
        device=device,
        sites=sites,
        attention_backend=attention_backend,
        attention_reason=attention_reason,
        sources=merged.sources | ({} if "vocab" in merged.values else {"vocab": "tokenizer"}),
    )
    _check_length(contract)
    return contract


def moved(contract: Contract, device: Device, control: Control) -> Contract:
    """The same terms on another device or under other run control. Only the backends are chosen again."""
    backend, reason = _attention_backend(contract.precision, device, control.backend)
    sites = tuple(Choice.of(site).on(device, control.backend, site.name, site.parameters) for site in contract.sites)
    placement = {"device": device, "control": control, "sites": sites}
    return contract.model_copy(update=placement | {"attention_backend": backend, "attention_reason": reason})


def _attention_backend(precision: Numerics, device: Device, backend: str) -> tuple[str, str]:
    kind = attention_named(precision.attention)
    # PyTorch's own attention runs as it is everywhere: there is nothing in it to emulate.
    return choose_backend("native" if kind.capabilities is None else backend, kind.name, device.why_not_attention(kind))


def _check_length(contract: Contract) -> None:
    window = contract.schedule.sequence + 1
    if contract.content.tokens < contract.held_out + window:
        raise InputError(
            f"{', '.join(contract.inputs.data) or 'The built-in corpus'} is too short: it has "
            f"{contract.content.tokens:,} tokens, and training and validation each need a window of {window:,}. "
            "Add data or lower --sequence."
        )


def _sites(model: Shape, precision: Numerics, device: Device, backend: str) -> Iterator[Site]:
    weights = list(matmul_weights(model))
    if idle := idle_rules([weight.name for weight in weights], precision.rules):
        raise InputError(idle[0])
    wide = "fp32" if precision.linear == "fp32" else "bf16"
    defaults = {
        "linear": Choice(precision.linear),
        "router": Choice("fp32", ROUTER_REASON),
        "head": Choice(wide, HEAD_REASON),
    }
    for weight in weights:
        choice = first_match(weight.name, precision.rules) or defaults[weight.role]
        yield choice.on(device, backend, weight.name, weight.parameters)
