"""The resolver. It is pure: the device, the inputs' content and any promoted policy are its arguments."""

from collections.abc import Iterator, Sequence

from narrowcast.contract.bodies import PROFILES, Profile
from narrowcast.contract.contract import Content, Contract
from narrowcast.contract.layers import Layer, merge
from narrowcast.contract.layout import Weight, matmul_weights
from narrowcast.contract.request import Request
from narrowcast.contract.settings import Adam, Control, Inputs, Numerics, Schedule, Shape, Validity
from narrowcast.errors import InputError
from narrowcast.hardware import Device, choose_backend
from narrowcast.recipes import attention_named
from narrowcast.sites import HEAD_REASON, ROUTER_REASON, Choice, first_match, idle_rules


def resolve(request: Request, device: Device, content: Content, policy: Sequence[Layer] = ()) -> Contract:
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
    sites = tuple(
        choice.on(device, control.backend, weight.name, weight.parameters)
        for weight, choice in recipe_choices(model, precision)
    )
    schedule, inputs = merged.group(Schedule), merged.group(Inputs)
    if (last := max(inputs.stage_data, default=1)) > len(schedule.accumulation):
        raise InputError(f"stage_data names stage {last}, but accumulation has {len(schedule.accumulation)} stage(s).")
    attention_backend, attention_reason = _attention_backend(precision, device, control.backend)

    pair = Profile(precision.linear, precision.attention)
    return Contract(
        body=body,
        size=merged.values["size"],
        profile=next((name for name, profile in PROFILES.items() if profile == pair), "custom"),
        model=model,
        precision=precision,
        optimizer=merged.group(Adam),
        schedule=schedule,
        inputs=inputs,
        content=content,
        validity=merged.group(Validity),
        control=control,
        device=device,
        sites=sites,
        attention_backend=attention_backend,
        attention_reason=attention_reason,
        sources=merged.sources | ({} if "vocab" in merged.values else {"vocab": "tokenizer"}),
    )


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


def recipe_choices(model: Shape, precision: Numerics) -> Iterator[tuple[Weight, Choice]]:
    weights = list(matmul_weights(model))
    if idle := idle_rules([weight.name for weight in weights], precision.rules):
        raise InputError(idle[0])
    defaults = {
        "linear": Choice(precision.linear),
        "router": Choice("fp32", ROUTER_REASON),
        "head": Choice("fp32" if precision.linear == "fp32" else "bf16", HEAD_REASON),
    }
    return ((weight, first_match(weight.name, precision.rules) or defaults[weight.role]) for weight in weights)
