"""Has a GPU array inside an object arrive on the receiver's current device.

CuPy's own pickle does that. torch's names the sender's device, and Numba's arrays have none. Each
library makes its own copies, after the work on its stream. This module is loaded on first use.
"""

import io
import pickle
from importlib import import_module
from operator import methodcaller
from sys import modules
from typing import Any


def reduce_array(value: Any) -> Any:
    """What ``__reduce__`` should give for a GPU array. NotImplemented for anything else."""
    kind = type(value)
    library = str(kind.__module__).partition(".")[0]
    if library == "numba" and kind.__name__ == "DeviceNDArray":
        return numba_array, (value.copy_to_host(),)
    if library != "torch" or kind.__name__ not in ("Tensor", "TypedStorage", "UntypedStorage"):
        return NotImplemented
    if getattr(value, "_untyped_storage", value).device.type != "cuda":  # a TypedStorage would warn
        return NotImplemented
    if kind.__name__ != "Tensor":
        return methodcaller("cuda"), (value.cpu(),)
    torch = modules["torch"]
    special = value.layout != torch.strided or value.is_quantized or value.is_nested
    if special or vars(value) or not value.numel():
        return NotImplemented  # torch takes it apart, and its storages come here
    items = value.detach().resolve_conj().resolve_neg().contiguous().cpu()
    memory = items.as_strided([items.numel()], [1]).view(torch.uint8).numpy()
    return torch_tensor, (memory, value.dtype, tuple(value.shape), value.requires_grad)


def numba_array(array: Any) -> Any:
    """A copy on the current device."""
    return import_module("numba.cuda").to_device(array)


def torch_tensor(memory: Any, dtype: Any, shape: tuple[int, ...], requires_grad: bool) -> Any:
    """A tensor on the current device, with these bytes."""
    on_device = import_module("torch").from_numpy(memory).cuda()
    return on_device.view(dtype).reshape(shape).detach().requires_grad_(requires_grad)


class Pickler(pickle.Pickler):
    """It differs from the standard one only for GPU arrays."""

    def reducer_override(self, value: Any) -> Any:
        return reduce_array(value)


def may_exist() -> bool:
    """Whether a process that has imported ``torch.cuda`` or ``numba.cuda`` may have GPU arrays."""
    return "numba.cuda" in modules or modules["torch.cuda"].is_initialized()


def dumps(value: Any, protocol: int) -> bytes:
    """`pickle.dumps`, in a process that has imported ``torch.cuda`` or ``numba.cuda``."""
    if not may_exist():
        return pickle.dumps(value, protocol)
    file = io.BytesIO()
    Pickler(file, protocol).dump(value)
    return file.getvalue()
