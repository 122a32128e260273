"""A stand-in for CUDA's capture: it runs nothing, and its replay repeats the operations on the same memory."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        kwargs = kwargs or {}
        given = dict(zip((a.name for a in function._schema.arguments), args, strict=False)) | kwargs
        written = [given[a.name] for a in function._schema.arguments if a.alias_info and a.alias_info.is_write]
        self.overwritten += [(x, x.clone()) for x in tree_leaves(written)]
        out = function(*args, **kwargs)
        if not function.is_view and "empty" not in function.__name__:
            self.operations.append((function, args, kwargs, [] if written else tree_leaves(out)))
        return out


def capture(work):
    with _Recorder() as recorder:
        result = work()
    for x, before in reversed(recorder.overwritten):
        x.data.copy_(before)

    @torch.no_grad()
    def replay():
        for function, args, kwargs, outputs in recorder.operations:
            for place, value in zip(outputs, tree_leaves(function(*args, **kwargs)), strict=False):
                if isinstance(place, torch.Tensor):
                    place.data.copy_(value)

    return replay, result
