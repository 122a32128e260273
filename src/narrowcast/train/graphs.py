"""A microbatch's forward and backward pass as one CUDA graph, for bodies so small that launching kernels is the cost.

A graph repeats kernels on fixed addresses, and no Python. So the tokens and the cached weights are copied to where it
reads them, the gradients are summed in buffers of its own, and the calls that it stands for are counted at each replay.
"""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor, nn

from narrowcast.backends.interface import BothWays
from narrowcast.backends.selfcheck import TOLERANCE
from narrowcast.errors import CheckError, first_line
from narrowcast.models.base import Model
from narrowcast.models.loss import descend
from narrowcast.models.tallies import tallies_of
from narrowcast.nn.tally import Tally

Work = Callable[[], Tensor]
_REMEDY = "Use --set cuda_graphs=false."


class Capturer:
    """One graph's, with a stream of its own: destroying a graph frees cuBLAS's workspace for all on its stream."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()

    def warm_up(self, work: Work) -> Tensor:
        """An ordinary pass on that stream, as CUDA asks before a capture. Anything that compiles does so here."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            result = work()
        torch.cuda.synchronize()
        return result

    def capture(self, work: Work) -> tuple[Callable[[], None], Tensor]:
        """What replays it, and the tensor that each replay fills. Nothing runs yet."""
        graph = torch.cuda.CUDAGraph()
        # A capture that fails does not leave its stream, so the outer context does.
        with torch.cuda.stream(self._stream), torch.cuda.graph(graph, stream=self._stream):
            result = work()
        return graph.replay, result


class Graphed(nn.Module):
    """Called as the model is, for training passes. Its backward pass is over by the time that it returns."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        self._captured_for: object = None
        self._graph: _Graph | None = None

    def forward(self, tokens: Tensor, loss_scale: float = 1.0) -> tuple[Tensor, Tensor]:
        # None of these changes within a step.
        conditions = (tokens.shape, loss_scale, self.model.entered, self.model.precision.known_histories)
        if self._graph is None or conditions != self._captured_for:
            self._graph = None  # so that its memory is free for the next
            self._graph, self._captured_for = _Graph(self.model, tokens, loss_scale), conditions
        return self._graph.run(tokens), torch.zeros((), device="cpu", requires_grad=True)


class _Graph:
    def __init__(self, model: Model, tokens: Tensor, loss_scale: float) -> None:
        self._model, self._tokens, self._parameters = model, tokens.clone(), list(model.parameters())
        self._grads: list[Tensor] = [torch.zeros_like(p) for p in self._parameters]

        def both_passes() -> Tensor:
            with model.precision.accumulating():
                loss, objective = model(self._tokens, loss_scale=loss_scale)
                descend(objective)
            return loss.detach()

        self._lend_gradients()
        capturer = Capturer()
        self._expected: Tensor | None = self._outcome(capturer.warm_up(both_passes))
        self._weights, before = [layer.binding.casts for layer in model.precision.layers], _calls(model)
        try:
            self._replay, self._loss = capturer.capture(both_passes)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = error.__context__ if isinstance(error.__context__, Exception) else error  # ending it fails too
            raise CheckError(f"CUDA could not capture a pass: {first_line(cause)} {_REMEDY}") from None
        self._calls = _calls(model) - before
        self._count(-1)
        # The warm-up's amaxes may stay, since the first replay will see the same ones.
        model.precision.rewind()
        model.zero_grad()

    def run(self, tokens: Tensor) -> Tensor:
        if self._parameters[0].grad is None:  # a step begins
            self._lend_gradients()
            self._bring_weights()
        self._tokens.copy_(tokens)
        self._replay()
        self._count(1)
        if self._expected is not None:
            self._check(self._expected)
            self._expected = None
        return self._loss.clone()

    def _bring_weights(self) -> None:
        """Those that the optimizer has recast in place are there already."""
        stale = [
            (old, new)
            for before, layer in zip(self._weights, self._model.precision.layers, strict=True)
            if before is not layer.binding.casts
            for old, new in zip(_as_bytes(before), _as_bytes(layer.binding.casts), strict=True)
            if old.data_ptr() != new.data_ptr()
        ]
        if stale:
            torch._foreach_copy_([old for old, _ in stale], [new for _, new in stale])

    def _lend_gradients(self) -> None:
        torch._foreach_zero_(self._grads)
        for parameter, grad in zip(self._parameters, self._grads, strict=True):
            parameter.grad = grad

    def _count(self, times: int) -> None:
        for (tally, label), calls in self._calls.items():
            tally.add(label, times * calls)

    def _outcome(self, loss: Tensor) -> Tensor:
        norm = torch.stack(torch._foreach_norm(self._grads, 2, torch.float32)).norm()
        return torch.stack([loss, norm]).nan_to_num(torch.inf, torch.inf)

    def _check(self, expected: Tensor) -> None:
        found = self._outcome(self._loss)
        if not torch.allclose(found, expected, rtol=TOLERANCE):
            raise CheckError(
                f"The self-check of a CUDA graph failed: its loss and gradient norm are {found.tolist()}, and "
                f"{expected.tolist()} without it. {_REMEDY}"
            )


def _as_bytes(casts: BothWays | None) -> list[Tensor]:
    """A cached weight as bytes, which one kernel copies whatever their formats. Two orientations may share theirs."""
    storages = dict.fromkeys(x.untyped_storage() for q in casts or () if q for x in q.tensors if x is not None)
    return [torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage) for storage in storages]


def _calls(model: Model) -> Counter[tuple[Tally, str]]:
    """Every count that the model keeps."""
    return Counter({(tally, label): n for tally in tallies_of(model) for label, n in tally.read().items()})
