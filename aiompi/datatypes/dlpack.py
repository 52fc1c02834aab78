"""DLPack, as torch tensors have it: its structures, and arrays over an exporter's host memory."""

import ctypes
from typing import Any

import numpy as np

from aiompi.datatypes.elements import BFLOAT16, Array

CPU, CUDA_HOST, ROCM_HOST = 1, 3, 11
"""The devices whose memory is the host's. The last two are pinned memory."""
CUDA, CUDA_MANAGED = 2, 13
READ_ONLY, IS_COPIED = 1, 2
UNSIGNED, BFLOAT = 1, 4
KINDS = {0: "i", UNSIGNED: "u", 2: "f", 5: "c", 6: "b"}
"""numpy's letters for DLPack's type codes."""
PLAIN, VERSIONED = b"dltensor", b"dltensor_versioned"

_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor(ctypes.Structure):
    """DLPack's ``DLTensor``."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class VersionedHeader(ctypes.Structure):
    """DLPack's ``DLManagedTensorVersioned``."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


class BfloatExporter:
    """It passes on the capsules of ``source``, but with bfloat16 as uint16, which numpy accepts."""

    def __init__(self, source: Any) -> None:
        self.source = source

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.source.__dlpack__(**options)
        _open(capsule)[0].code = UNSIGNED
        return capsule


class ArrayBase:
    """The base of an array: it keeps the exporter alive, which a capsule need not do."""

    def __init__(self, source: Any, array: Array, writable: bool) -> None:
        self.source, self.array = source, array
        interface = array.__array_interface__
        self.__array_interface__ = interface | {"data": (interface["data"][0], not writable)}


def _open(capsule: Any) -> tuple[Tensor, bool]:
    """The tensor in a capsule, and whether it is read-only. Before DLPack 1 none is."""
    if not _is_named(capsule, VERSIONED):
        return Tensor.from_address(_pointer_in(capsule, PLAIN)), False
    header = VersionedHeader.from_address(_pointer_in(capsule, VERSIONED))
    if header.version[0] != 1:
        raise BufferError(f"it has DLPack version {header.version[0]}")
    return header.tensor, bool(header.flags & (READ_ONLY | IS_COPIED))


def _check_sign(source: Any) -> None:
    if getattr(source, "is_neg", bool)():  # torch would export the values without their sign
        raise BufferError("its negative bit is set; call resolve_neg() first")


def export(source: Any, stream: int) -> tuple[Any, Tensor, bool]:
    """A capsule, which keeps its tensor valid; that tensor; and whether it is read-only.

    The producer has ``stream`` wait for the work that it has queued.
    """
    _check_sign(source)
    try:
        capsule = source.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        capsule = source.__dlpack__(stream=stream)
    return capsule, *_open(capsule)


def dtype_of(tensor: Tensor) -> np.dtype[Any]:
    """The type of a tensor's elements."""
    if (tensor.code, tensor.bits, tensor.lanes) == (BFLOAT, 16, 1):
        return BFLOAT16
    if tensor.code not in KINDS or tensor.bits % 8 or tensor.lanes != 1:
        raise BufferError("no datatype has its elements; view it as uint8")
    return np.dtype(f"{KINDS[tensor.code]}{tensor.bits // 8}")


def is_on_host(source: Any) -> bool:
    """Whether the CPU can read and write the exporter's memory."""
    return source.__dlpack_device__()[0] in (CPU, CUDA_HOST, ROCM_HOST)


def as_array(source: Any) -> Array:
    """An array over the exporter's memory, which is writable unless the exporter says otherwise."""
    _check_sign(source)
    array: Array
    if str(getattr(source, "dtype", "")).endswith("bfloat16"):
        array = np.from_dlpack(BfloatExporter(source)).view(BFLOAT16)
    else:
        array = np.from_dlpack(source)
    return np.asarray(ArrayBase(source, array, array.flags.writeable or _is_writable(source)))


def _is_writable(source: Any) -> bool:
    """Read the flag of a DLPack 1 capsule. Older capsules have none, and count as writable.

    numpy marks those as read-only, and before version 2.2.5 it marks every capsule so.
    """
    try:
        capsule = source.__dlpack__(max_version=(1, 0))
    except TypeError:
        return True
    return not _open(capsule)[1]
