"""Counting what ran, where it runs.

Eager code counts each call. In a graph that someone else compiles, each count is an operator. A graph that is compiled
here has its counts lifted out: the trace shows which calls it makes, forward and backward, and those are added each
time that it runs in that direction. Either way a label comes from what the matmul was really given.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from narrowcast.opaque import opaque

COMPILER = "inductor"

_CAPACITY = 4096
_POSITIONS: dict[str, int] = {}
"""Each label's place in a tally. It only ever grows, and holds no counts itself."""
_running: ContextVar[Sequence["Tally"]] = ContextVar("running")
"""The tallies of the block whose compiled code is running. Blocks share that code."""


@opaque("count", mutates=("counts",), shapes=lambda counts, label, calls: None)
def _count(counts: Tensor, label: str, calls: int) -> None:
    counts.numpy()[_POSITIONS.setdefault(label, len(_POSITIONS))] += calls


@opaque("mark")
def _mark(place: str, label: str, calls: int) -> None:
    """Stands in a trace for a count that `_lift_counts` will take out."""


_MARK = torch.fx.node.has_side_effect(torch.ops.narrowcast.mark.default)


class Tally:
    """Calls by label."""

    def __init__(self) -> None:
        self._eager, self._compiled = Counter[str](), torch.zeros(_CAPACITY, dtype=torch.int64, device="cpu")
        self.place: str | None = None
        """Its number among its block's, if `compile_counting` has that block. The compiler leaves a string as it is."""

    def add(self, label: str, calls: int = 1) -> None:
        if not torch.compiler.is_compiling():
            self._eager[label] += calls
        elif self.place is None:
            _count(self._compiled, label, calls)
        else:
            _mark(self.place, label, calls)

    def read(self) -> dict[str, int]:
        compiled = Counter(dict(zip(_POSITIONS, self._compiled[: len(_POSITIONS)].tolist(), strict=True)))
        return dict(self._eager + compiled)


def compile_counting(forward: Callable[..., Any], tallies: Sequence[Tally], *, whole_graph: bool) -> Callable[..., Any]:
    """`torch.compile`, with these tallies counted outside the graph."""
    for place, tally in enumerate(tallies):
        tally.place = str(place)
    compiled = torch.compile(forward, backend=_lift_counts, fullgraph=whole_graph, dynamic=False)

    def run(*args: Any, **kwargs: Any) -> Any:
        token = _running.set(tallies)
        try:
            return compiled(*args, **kwargs)
        finally:
            _running.reset(token)

    return run


def _lift_counts(graph: GraphModule, inputs: list[Tensor]) -> Callable[..., Any]:
    backward = [mark for body in _backward_bodies(graph) for mark in _take_marks(body)]
    forward = _take_marks(graph)
    compiled = torch._dynamo.lookup_backend(COMPILER)(graph, inputs)

    def run(*args: Any) -> Any:
        tallies = _running.get()
        _add(tallies, forward)  # first, since recomputation leaves the call by an exception once it has what it needs
        outputs = compiled(*args)
        if backward and (node := _backward_node(outputs)) is not None:
            node.register_prehook(lambda _: _add(tallies, backward))
        return outputs

    return run


def _add(tallies: Sequence[Tally], marks: Sequence[tuple[int, str, int]]) -> None:
    for place, label, calls in marks:
        tallies[place]._eager[label] += calls


def _graphs_in(graph: GraphModule) -> list[GraphModule]:
    return [module for module in graph.modules() if isinstance(module, GraphModule)]


def _backward_bodies(graph: GraphModule) -> Iterator[GraphModule]:
    """The traces of the autograd functions' `backward` methods."""
    for part in _graphs_in(graph):
        for node in part.graph.nodes:
            if node.target is torch.ops.higher_order.autograd_function_apply:
                yield getattr(part, node.args[1].target)


def _take_marks(graph: GraphModule) -> list[tuple[int, str, int]]:
    marks = []
    for part in _graphs_in(graph):
        for node in part.graph.find_nodes(op="call_function", target=_MARK):
            place, label, calls = node.args
            marks.append((int(place), label, calls))
            part.graph.erase_node(node)
        part.recompile()
    return marks


def _backward_node(outputs: Sequence[Any]) -> Any:
    """The one node of autograd's graph that runs the compiled backward pass; None if nothing needs a gradient."""
    for x in outputs:
        if isinstance(x, Tensor) and x.requires_grad:
            node = (x if x._base is None else x._base).grad_fn
            if node is not None and node.name() == "CompiledFunctionBackward":
                return node
    return None
