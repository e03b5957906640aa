"""Simulates a GPU on torch's meta device: counts uploads, synchronizations and kernels, and lists CPU operations."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from srcli.models.backends.base import Backend

META = torch.device("meta")
aten = torch.ops.aten


class NoOpBackend(Backend):
    """A backend that returns an uninitialized tensor of the output shape."""

    is_batch_invariant = True

    def __init__(self, scale, device):
        super().__init__(torch.nn.Identity(), device, torch.float32)
        self.scale = scale

    def __call__(self, images):
        count, bands, height, width = images.shape
        return images.new_empty(count, bands, height * self.scale, width * self.scale)


class DeviceSimulation(TorchDispatchMode):
    """Caches meta results, which torch computes in Python far more slowly than it launches a kernel."""

    def __init__(self):
        super().__init__()
        self.upload_count = self.sync_count = self.kernel_count = 0
        self.host_operations = []
        self._results = {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation.overloadpacket in (aten.to, aten.item, aten.is_nonzero):
            with self:
                return operation.decompose(*args, **kwargs)
        tensors = [t for a in args for t in (a if isinstance(a, list) else [a]) if isinstance(t, torch.Tensor)]
        if operation is aten._local_scalar_dense.default:
            self.sync_count += 1
            return False
        if operation is aten._to_copy.default and kwargs.get("device", args[0].device) != args[0].device:
            self.sync_count, self.upload_count = self.sync_count + args[0].is_meta, self.upload_count + args[0].is_cpu
            return self._copy(args[0], kwargs["device"])
        if operation.is_view or not tensors:
            return operation(*args, **kwargs)
        if not all(tensor.is_meta for tensor in tensors):
            self.host_operations.append(operation)
            return operation(*args, **kwargs)
        self.kernel_count += 1
        if operation._schema.is_mutable:
            return args[0]
        key = (
            operation,
            *(tuple(map(_get_layout, a)) if isinstance(a, list) else _get_layout(a) for a in args),
            *kwargs.items(),
        )
        if key not in self._results:
            self._results[key] = operation(*args, **kwargs)
        return tree_map(torch.Tensor.detach, self._results[key])

    def _copy(self, tensor, device):
        if (key := (tensor.shape, tensor.dtype, device)) not in self._results:
            self._results[key] = torch.ones(tensor.shape, dtype=tensor.dtype, device=device)
        return self._results[key]


def _get_layout(value):
    return (value.shape, value.stride(), value.dtype) if isinstance(value, torch.Tensor) else value
