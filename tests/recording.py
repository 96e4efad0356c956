"""A stand-in for CUDA graphs on the CPU. It freezes Python values and addresses just as they do."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from framework.algos.nets import kernels
from framework.device import transfer
from framework.training import acceleration

_ON_THE_HOST = {"_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "lift_fresh"}


def as_on_a_gpu(monkeypatch):
    """Runs on the CPU then take a GPU's path: its operations, its lag, and graphs."""
    monkeypatch.setitem(acceleration.RECORDERS, "cpu", Recorder)
    monkeypatch.setattr(kernels, "CPU_TYPES", set())
    monkeypatch.setattr(transfer, "is_asynchronous", lambda device: True)
    Recorder.replays = 0


class Recorder:
    replays = 0

    def __init__(self, device):
        self.device = device

    def warm_up(self, work):
        return work()

    def record(self, work):
        generator = torch.get_rng_state()
        try:
            with _Tape() as tape:
                return tape.replay, work()
        finally:  # a capture computes nothing
            torch.set_rng_state(generator)
            with torch.inference_mode():
                for tensor, before in reversed(tape.overwritten):
                    tensor.copy_(before)


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, schema = kwargs or {}, operation._schema
        if operation.overloadpacket.__name__ in _ON_THE_HOST:
            raise RuntimeError(f"{operation} needs the host")
        if torch.Tag.inplace_view in operation.tags:
            return operation(*args, **kwargs)
        given = dict(zip([a.name for a in schema.arguments], args, strict=False)) | kwargs
        written = [given[a.name] for a in schema.arguments if a.is_write and a.name in given]
        if operation.overloadpacket.__name__ == "native_batch_norm":  # its schema does not say so
            written += [given["running_mean"], given["running_var"]]
        self.overwritten += [(_alias(t), t.clone()) for t in _tensors(written)]
        inputs = tree_map_only(torch.Tensor, _alias, (args, kwargs))
        result = operation(*args, **kwargs)
        old = {tensor.untyped_storage().data_ptr() for tensor in _tensors(inputs)}
        outputs = {
            i: _alias(tensor)
            for i, tensor in enumerate(_tensors(result))
            if tensor.untyped_storage().data_ptr() not in old
        }
        if written or outputs:
            self.calls.append((operation, inputs, outputs))
        return result

    def replay(self):
        Recorder.replays += 1
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for operation, (args, kwargs), outputs in self.calls:
                results = _tensors(operation(*args, **kwargs))
                for i, tensor in outputs.items():
                    tensor.copy_(results[i])


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _alias(tensor):
    """The same memory, whatever happens to the shape of `tensor`."""
    return tensor.detach()
