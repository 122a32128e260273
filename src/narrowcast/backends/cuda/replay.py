"""Operators that work out their launches once for each layout of their arguments, and from then on repeat them.

An operator's Python, and Triton's search for the right binary, take several times as long as the launch itself. So the
first call is watched. If all that it did was to allocate tensors and launch kernels, then a later call allocates the
same tensors and launches the same binaries, with only the addresses changed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]
from torch.utils._python_dispatch import TorchDispatchMode

from narrowcast.backends import choices
from narrowcast.backends.cuda.launch import Launch, is_recording, recorded_launches
from narrowcast.opaque import opaque
from narrowcast.quant.scaling import has_history

P = ParamSpec("P")
R = TypeVar("R")

_MOST_PLANS = 256
"""For each operator. A model with ever new lengths gains nothing from more, and watching a call is slow."""
_ALIGNMENT = 16
"""Triton compiles another binary for an address that is a multiple of this."""


def kernel_op(name: str, mutates: tuple[str, ...] = ()) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`opaque`, for a function that launches kernels, and whose first argument is a tensor.

    What it launches may depend on its arguments' layouts, on `choices` and on `has_history`, and on nothing else.
    """
    return lambda function: opaque(name, mutates, shapes=function)(replayed(function))


def replayed(function: Callable[P, R]) -> Callable[P, R]:
    plans: dict[tuple[Any, ...], Plan | None] = {}

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        first = args[0]
        device = first.get_device() if type(first) is Tensor else -1
        if kwargs or device < 0 or device != torch._C._cuda_getDevice() or is_recording():
            return function(*args, **kwargs)
        key = tuple([_layout(x) if isinstance(x, Tensor) else x for x in args])
        plan = plans.get(key)
        if plan is not None and plan.is_current():
            return plan.run(args, device)
        if plan is None and (key in plans or len(plans) >= _MOST_PLANS):
            return function(*args, **kwargs)
        with recorded_launches() as launches, choices.asked() as questions, _OtherWork() as other_work:
            result = function(*args, **kwargs)
        plans[key] = None if other_work.seen else Plan.of(args, result, launches, questions)
        return result

    return call


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() % _ALIGNMENT, has_history(x)


class _OtherWork(TorchDispatchMode):
    """Notices any operation of PyTorch's own, other than views and allocations."""

    seen = False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= not function.is_view and "empty" not in function.__name__
        return function(*args, **kwargs or {})


@dataclass(frozen=True)
class _Call:
    """One launch, with gaps for its addresses."""

    binary: Any
    grid: tuple[int, ...]
    arguments: list[Any]
    addresses: list[tuple[int, int, int]]
    """For each: its place in `arguments`, the number of the tensor that it lies in, and its offset in bytes."""


@dataclass(frozen=True)
class Plan:
    """What one call allocated and launched. Its tensors are numbered: the arguments, the results, then scratch."""

    allocations: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]
    results: int | None
    """How many of the allocations are returned; None for a lone tensor."""
    calls: list[_Call]
    answers: list[tuple[str, tuple[str, ...], str]]

    @classmethod
    def of(
        cls, args: Sequence[Any], result: Any, launches: Sequence[Launch], questions: choices.Questions
    ) -> "Plan | None":
        """None unless it is certain where each address came from."""
        results = [result] if isinstance(result, Tensor) else list(result or ())
        tensors = [*args, *results]
        if not all(type(x) is Tensor and _owners(x, tensors) == [len(args) + n] for n, x in enumerate(results)):
            return None
        if any(x.storage_offset() or x.nbytes != x.untyped_storage().nbytes() for x in results):
            return None
        calls = [_call_of(launch, tensors) for launch in launches]
        if any(call is None for call in calls):
            return None
        return cls(
            allocations=[(tuple(x.shape), x.stride(), x.dtype) for x in tensors[len(args) :]],
            results=None if isinstance(result, Tensor) else len(results),
            calls=[call for call in calls if call is not None],
            answers=[(work, names, choices.answer(work, names)) for work, names in questions.items()],
        )

    def is_current(self) -> bool:
        return all(choices.ask(work, names) == name for work, names, name in self.answers)

    def run(self, args: Sequence[Any], device: int) -> Any:
        made = [_empty_strided_cuda(*allocation) for allocation in self.allocations]
        tensors = [*args, *made]
        stream = torch._C._cuda_getCurrentRawStream(device)
        for call in self.calls:
            binary, arguments = call.binary, call.arguments.copy()
            for place, number, offset in call.addresses:
                arguments[place] = tensors[number].data_ptr() + offset
            binary.run(*call.grid, stream, binary.function, binary.packed_metadata, None, None, None, *arguments)
        return made[0] if self.results is None else tuple(made[: self.results]) or None


def _call_of(launch: Launch, tensors: list[Any]) -> _Call | None:
    """Scratch tensors are appended to `tensors` as they are met."""
    if not hasattr(launch.binary, "packed_metadata"):  # it ran in the interpreter
        return None
    constants = launch.kernel.params[len(launch.arguments) :]
    arguments = [*launch.arguments, *(launch.options.get(p.name, p.default) for p in constants)]
    addresses = []
    for place, x in enumerate(arguments):
        if not isinstance(x, Tensor):
            if not isinstance(x, int | float | str | None):  # such as a tensor descriptor, which holds an address
                return None
            continue
        owners = [number for number, other in enumerate(tensors) if other is x] or _owners(x, tensors)
        if not owners:
            owners = [len(tensors)]
            tensors.append(x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage()))
        if len(owners) > 1:
            return None
        addresses.append((place, owners[0], x.data_ptr() - tensors[owners[0]].data_ptr()))
        arguments[place] = None
    return _Call(launch.binary, (*launch.grid, 1, 1)[:3], arguments, addresses)


def _owners(x: Tensor, tensors: Sequence[Any]) -> list[int]:
    """The numbers of the tensors that share its storage."""
    storage = x.untyped_storage()
    return [n for n, other in enumerate(tensors) if isinstance(other, Tensor) and other.untyped_storage() is storage]
