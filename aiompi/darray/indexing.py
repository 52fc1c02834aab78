"""Interprets an index as numpy does, and finds the owners of the elements that it selects.

Last axes that are undivided and taken whole form a *row*, which is located and moved as a unit. If
there are no such axes, a row is one element.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from aiompi.darray.distribution import Array, Distribution, Indices
from aiompi.darray.errors import BadIndexError, BadIndexTypeError, BadTypeError, BadValueError

Shape = tuple[int, ...]
WIDEST_ROW = 1 << 20


def entries_of(index: Any, ndim: int) -> list[Any]:
    """The items of an index, which may be a dict by axis."""
    if not isinstance(index, Mapping):
        return list(index) if isinstance(index, tuple) else [index]
    by_axis = {}
    for axis, entry in index.items():
        if axis not in range(-ndim, ndim) or axis % ndim in by_axis:
            raise BadIndexError(f"the index names axis {axis!r}, which is repeated or not there")
        by_axis[axis % ndim] = entry
    return [by_axis.get(axis, slice(None)) for axis in range(ndim)]


def is_array(entry: Any) -> bool:
    """Whether an item of an index is an array or integer, which numpy broadcasts together."""
    return not (entry is None or entry is Ellipsis or isinstance(entry, slice))


def broadcast_shape(shapes: list[Shape]) -> Shape:
    """The shape that index arrays of ``shapes`` broadcast to."""
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise BadIndexError(f"indices of the shapes {listed} don't broadcast together") from None


def integer_array(entry: Any, axis: int) -> Array:
    """An item of an index as an array of integers, of any width."""
    array = np.asarray(entry)
    if array.dtype.kind in "iu":
        return array
    if array.size == 0:
        return array.astype(np.intp)
    example = int(np.argmax(array != np.floor(array))) if array.dtype.kind == "f" else 0
    if array.dtype.kind == "O":
        is_int = np.vectorize(lambda each: type(each) is int)(array)
        if is_int.all():
            return array  # some int is too large for numpy, and the range check will report it
        example = int(np.argmin(is_int))
    advice = "give a mask as mask=" if array.dtype.kind == "b" else "give integers"
    raise BadIndexTypeError(
        f"the index of axis {axis} has {array.item(example)!r} ({array.dtype}); {advice}"
    )


def in_range(indices: Array, length: int, axis: int) -> Indices:
    """``indices`` with negative ones wrapped. Raises if one is out of range."""
    if indices.size == 0:
        return indices.astype(np.intp)
    lowest, highest = int(indices.min()), int(indices.max())
    if lowest < -length or highest >= length:
        wrong = highest if highest >= length else lowest
        raise BadIndexError(f"index {wrong} is out of range for axis {axis} of length {length}")
    indices = indices.astype(np.intp, copy=False)
    return indices if lowest >= 0 else np.where(indices < 0, indices + length, indices)


def point_indices(index: Any, shape: Shape) -> list[Indices]:
    """An index that has an array or an integer for every axis, checked and broadcast."""
    entries = entries_of(index, len(shape))
    if len(entries) != len(shape):
        raise BadIndexError(f"the index has {len(entries)} items; give {len(shape)}, one an axis")
    arrays = [
        in_range(integer_array(entry, axis), shape[axis], axis)
        for axis, entry in enumerate(entries)
    ]
    common = broadcast_shape([each.shape for each in arrays])
    return [np.broadcast_to(each, common) for each in arrays]


class Selection:
    """The elements that the index items ``entries`` select.

    Their ``shape`` is ``before + common + after``, where ``common`` is the broadcast shape of the
    index arrays. The constructor checks only types and shapes; `locate` reads the indices.
    """

    def __init__(self, distribution: Distribution, entries: list[Any], mask: Any) -> None:
        self.distribution = distribution
        self.arrays: dict[int, Array] = {}
        self.ranges: dict[int, tuple[int, range]] = {}
        """For each sliced axis, its place among ``before + after`` and its indices."""
        lengths = self._read(self._expand_ellipsis(entries))
        places = [place for place, entry in enumerate(entries) if is_array(entry)]
        # numpy puts the arrays' axes first, unless the arrays stand side by side.
        split = self.leading if places and places[-1] - places[0] < len(places) else 0
        self.before, self.after = tuple(lengths[:split]), tuple(lengths[split:])
        self.common = broadcast_shape([each.shape for each in self.arrays.values()])
        self.shape = self.before + self.common + self.after
        self.mask = None if mask is None else self._checked_mask(np.asarray(mask))
        self.row_axes = self._count_row_axes()
        self.width = math.prod(self.shape[len(self.shape) - self.row_axes :])
        self.rows = math.prod(self.shape) // self.width

    def _expand_ellipsis(self, entries: list[Any]) -> list[Any]:
        ndim = len(self.distribution.shape)
        dots = [place for place, entry in enumerate(entries) if entry is Ellipsis]
        given = sum(entry is not None for entry in entries) - len(dots)
        if len(dots) > 1:
            raise BadIndexError("the index has more than one `...`")
        if given > ndim:
            raise BadIndexError(f"the index has {given} items, but the array has {ndim} axes")
        place = dots[0] if dots else len(entries)
        return entries[:place] + [slice(None)] * (ndim - given) + entries[place + 1 :]

    def _read(self, entries: list[Any]) -> list[int]:
        lengths: list[int] = []
        self.leading = 0
        for entry in entries:
            axis = len(self.arrays) + len(self.ranges)
            if entry is None:
                lengths.append(1)
            elif isinstance(entry, slice):
                try:
                    indices = range(self.distribution.shape[axis])[entry]
                except (TypeError, ValueError) as error:
                    kind = BadIndexTypeError if isinstance(error, TypeError) else BadIndexError
                    raise kind(f"the index of axis {axis} is {entry}: {error}") from None
                self.ranges[axis] = len(lengths), indices
                lengths.append(len(indices))
            else:
                self.leading = self.leading if self.arrays else len(lengths)
                self.arrays[axis] = integer_array(entry, axis)
        return lengths

    def _checked_mask(self, mask: Array) -> Array:
        if mask.dtype.kind != "b" and mask.size:
            raise BadTypeError(f"the mask has {mask.item(0)!r} ({mask.dtype}); give bools")
        try:
            return np.broadcast_to(mask.astype(bool, copy=False), self.common)
        except ValueError:
            raise BadValueError(
                f"the mask has shape {mask.shape}, but the indices have {self.common}"
            ) from None

    def _count_row_axes(self) -> int:
        count, width = 0, 1
        for axis, each in reversed(list(enumerate(self.distribution._maps))):
            place = len(self.before) + len(self.after) - 1 - count
            width *= each.length
            whole = each.parts == 1 and self.ranges.get(axis) == (place, range(each.length))
            if not whole or count == len(self.after) or not 0 < width <= WIDEST_ROW:
                break
            count += 1
        return count

    def locate(self) -> tuple[Indices, Indices, Indices | None]:
        """Return three arrays, with an item for each selected row that is not masked out.

        They are the lowest rank that holds the row, its number among that rank's rows, and its
        number in the selection. The third is None if there is no mask.
        """
        maps = self.distribution._maps
        outer = self.shape[: len(self.shape) - self.row_axes]
        around = (1,) * len(self.before), (1,) * (len(self.after) - self.row_axes)
        owners: Any = 0
        rows: Any = 0
        for axis, each in enumerate(maps[: len(maps) - self.row_axes]):
            if axis in self.arrays:
                indices = self._checked(axis)
                padding = (1,) * (len(self.common) - indices.ndim)
                indices = indices.reshape(around[0] + padding + indices.shape + around[1])
            else:
                place, span = self.ranges[axis]
                place += len(self.common) if place >= len(self.before) else 0
                indices = np.arange(span.start, span.stop, span.step) if self.rows else np.arange(0)
                indices = indices.reshape(len(indices), *(1,) * (len(outer) - place - 1))
            if self.rows and each.length:
                parts, local = each.locate(indices)
                owners = parts * each.stride + owners
                rows = rows * each.extents()[parts] + local if axis else local
        owners, rows = (np.broadcast_to(each, outer).reshape(-1) for each in (owners, rows))
        if self.mask is None:
            return owners, rows, None
        mask = np.broadcast_to(self.mask.reshape(around[0] + self.common + around[1]), outer)
        places = np.flatnonzero(mask)
        return owners[places], rows[places], places

    def _checked(self, axis: int) -> Indices:
        indices, length = self.arrays[axis], self.distribution.shape[axis]
        if self.mask is None:
            return in_range(indices, length, axis)
        checked = np.zeros(self.common, np.intp)  # what the mask hides may be anything
        unmasked = np.broadcast_to(indices, self.common)[self.mask]
        checked[self.mask] = in_range(unmasked, length, axis)
        return checked
