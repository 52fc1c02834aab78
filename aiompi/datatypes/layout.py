"""Rearranges arrays whose memory order, strides or byte order differ from their sender's."""

from collections.abc import Iterator

import numpy as np

from aiompi.datatypes.elements import UNTYPED, Array

FORTRAN = 1
SWAPPED = 2
STRIDED = 4
"""Never on the wire: a strided array is sent in index order."""


def needs_rearranging(sent: tuple[int, int, int], expected: tuple[int, int, int]) -> bool:
    """Whether a message can't land as it is. Each side is (element, layout, shape)."""
    differences = sent[1] ^ expected[1]
    return bool(
        expected[1] & STRIDED
        or (differences & SWAPPED and UNTYPED not in (sent[0], expected[0]))
        or (differences & FORTRAN and sent[2] == expected[2] != 0)
    )


def rearrange(
    payload: memoryview,
    sent: tuple[int, int, int],
    array: Array,
    shape: int,
    slice_size: int,
) -> Iterator[None]:
    """Store a message into ``array``, pausing after each slice. ``sent`` is as above."""
    element, layout, sent_shape = sent
    dtype = array.dtype
    if element != UNTYPED:
        dtype = dtype.newbyteorder("=").newbyteorder("S" if layout & SWAPPED else "=")
    values = np.frombuffer(payload, dtype, len(payload) // dtype.itemsize)
    same_shape = sent_shape == shape != 0
    transposed = layout & FORTRAN if same_shape else array.flags.f_contiguous
    target = (array.T if transposed else array).flat
    step = _items_per_slice(array, slice_size)
    for start in range(0, values.size, step):
        chunk = values[start : start + step]
        target[start : start + chunk.size] = chunk
        yield


def gather_native(
    array: Array, into: memoryview, index_order: bool, slice_size: int
) -> Iterator[None]:
    """Write ``array`` out flat and in this host's byte order, pausing after each slice."""
    values = np.frombuffer(into, array.dtype.newbyteorder("="))
    source = (array.T if array.flags.f_contiguous and not index_order else array).flat
    step = _items_per_slice(array, slice_size)
    for start in range(0, values.size, step):
        values[start : start + step] = source[start : start + step]
        yield


def _items_per_slice(array: Array, slice_size: int) -> int:
    return max(1, slice_size // 4 // array.itemsize)  # item by item is slower than a plain copy
