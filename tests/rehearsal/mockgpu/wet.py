"""A wet run: each operation runs its real CUDA host code, and then its values are worked out in the same memory."""

from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from mockgpu import reference, replay

# These compute nothing, or only copy, which the mock itself does.
_NO_VALUES = {
    "_has_compatible_shallow_copy_type", "_local_scalar_dense", "_pin_memory", "_unsafe_view", "is_pinned",
    "record_stream", "resize_", "set_",
}  # fmt: skip
# The host code of these reads what a kernel has computed.
_READ_BACK = {"_unique2", "allclose", "bincount", "equal", "masked_select", "nonzero", "repeat_interleave"}
_CUDA_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)


def install():
    replay.install()
    _interpret_triton()
    Wet().__enter__()  # for this thread and autograd's, until the process ends


def on_host(x):
    """A CUDA tensor as a CPU tensor over the same bytes, which it does not keep alive. Likewise a device."""
    if isinstance(x, torch.device) and x.type == "cuda":
        return torch.device("cpu")
    if isinstance(x, torch.Generator) and x.device.type == "cuda":
        return torch.Generator().manual_seed(hash((x.initial_seed(), x.get_offset())))  # each draw moves the offset
    if not (isinstance(x, torch.Tensor) and x.is_cuda):
        return x
    storage = x.untyped_storage()
    if not storage.nbytes():
        return torch.empty(x.shape, dtype=x.dtype, device="cpu")
    raw = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return torch.empty(0, dtype=x.dtype, device="cpu").set_(raw, x.storage_offset(), x.shape, x.stride())


class Wet(TorchDispatchMode):
    """Gives values to every operator on CUDA tensors."""

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
            return operator(*arguments, **options)
        leaves = tree_leaves((arguments, options))
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        if any(type(x) not in (torch.Tensor, torch.nn.Parameter) for x in tensors):
            return NotImplemented  # a subclass, such as DTensor, unwraps itself first
        devices = {x.device.type for x in tensors} | {x.type for x in leaves if isinstance(x, torch.device)}
        if "cuda" not in devices or "meta" in devices:
            return operator(*arguments, **options)
        if _calls_others(operator):
            with self:
                return operator.redispatch(_CUDA_KERNEL, *arguments, **options)
        if not _has_values(operator):
            return operator(*arguments, **options)
        if _reads_back(operator, arguments):
            assert not replay.is_capturing(), f"{operator} waits for the device during a capture"
            torch.cuda.synchronize()
            found = operator(*tree_map(on_host, arguments), **tree_map(on_host, options))
            return tree_map_only(torch.Tensor, torch.Tensor.cuda, found)
        return _with_values(operator, arguments, options)


def _name(operator):
    return operator.overloadpacket.__name__


def _calls_others(operator):
    """Autograd takes composites apart, but is not there in inference mode or inside an operator written in Python."""
    if operator.namespace in ("fsdp", "narrowcast"):
        return True
    keys = torch._C.DispatchKey
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return operator.namespace == "aten" and has(keys.CompositeImplicitAutograd) and not has(keys.CUDA)


def _has_values(operator):
    if operator.namespace != "aten" or operator.is_view or torch.Tag.inplace_view in operator.tags:
        return False
    return "empty" not in _name(operator) and _name(operator) not in _NO_VALUES


def _reads_back(operator, arguments):
    if _name(operator) == "index":
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    return _name(operator) in _READ_BACK


def _with_values(operator, arguments, options):
    host_arguments, host_options = tree_map(on_host, (arguments, options))
    declared = operator._schema.arguments
    given = dict(zip((argument.name for argument in declared), host_arguments, strict=False)) | host_options
    written = tree_leaves([given.get(x.name) for x in declared if x.alias_info and x.alias_info.is_write])

    # The host code's own copies and fills do happen, and must not be what the CPU then starts from.
    before = [(x, x.clone()) for x in written if isinstance(x, torch.Tensor)]
    result = operator(*arguments, **options)
    for x, old in before:
        x.copy_(old)

    formula = reference.formula_for(_name(operator))
    places = [] if written and not formula else [on_host(x) for x in tree_leaves(result)]

    def work():
        values = formula(given) if formula else tree_leaves(operator(*host_arguments, **host_options))
        for place, value in zip(places, values, strict=False):
            if isinstance(place, torch.Tensor) and value is not None and place.numel():
                place.copy_(value)

    replay.issue(work)
    return result


def _interpret_triton():
    from support import interpreter
    from triton.runtime.interpreter import GridExecutor

    interpreter.mend()
    interpret = GridExecutor.__call__

    def launch(self, *arguments, **options):
        tensors = [x for x in (*arguments, *options.values()) if isinstance(x, torch.Tensor)]
        freed = [x.shape for x in tensors if x.numel() and not x.untyped_storage().nbytes()]
        assert not freed, f"{self.fn.__name__} was given tensors whose memory has been freed: {freed}"
        devices = {x.device for x in tensors}
        assert [device.type for device in devices] == ["cuda"], f"{self.fn.__name__} was given tensors on {devices}"
        with _disable_current_modes():
            host_arguments = [on_host(x) for x in arguments]
            host_options = {name: on_host(x) for name, x in options.items()}
        replay.issue(lambda: interpret(self, *host_arguments, **host_options))

    GridExecutor.__call__ = launch
