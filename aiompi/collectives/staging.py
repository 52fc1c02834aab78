"""Finds the buffers that a collective's regions stand for, and makes the copies that it needs."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from aiompi.datatypes.arrays import arranged, as_fortran, native
from aiompi.datatypes.buffers import NOTHING, Buffer
from aiompi.datatypes.elements import FORTRAN
from aiompi.leaf.memory import Span

if TYPE_CHECKING:
    from aiompi.collectives.data import BufferData

BY_INDEX = 2
"""In a reduction, some rank has read a Fortran array by index. FORTRAN: some rank in its order."""


def fresh(nbytes: int) -> Span:
    """New memory, whose contents are undefined."""
    span = Span()
    span.allocate(nbytes)
    return span


def stage(data: "BufferData") -> Iterator[None] | None:
    """Set ``input`` and ``output`` now, and return the copying that is to fill them, if any."""
    source, target = data.source, data.target
    if data.relays_layout:
        data.input = data.output = arranged(target, target.element, data.layout, data.shape)
    else:
        same_shape = target is NOTHING or source.shape == target.shape
        by_index = data.reducer is not None and same_shape
        if data.reducer is not None and not same_shape and _takes_order(target, source):
            # Other ranks may combine by index, so only the result is put in memory order.
            data.output, by_index = as_fortran(target, source), True
        else:
            data.output = native(target, by_index)
        data.input = data.output if source is target else native(source, by_index)
        if data.reducer is not None and source.layout & FORTRAN:
            data.layout |= BY_INDEX if by_index else FORTRAN
    copying = None
    if data.snapshot or (source is not target and source.overlaps(target)):
        data.input, copying = private_copy(data.input, data.slice_size)
    elif data.input_start:
        data.input = data.input.window(data.input_start, target.size - data.input_start, 0)
    data.scattered = any(each.nbytes != each.size for each in (data.input, data.output))
    return copying


def is_fortran(buffer: Buffer) -> bool:
    """Whether the spec's array, bare or not, is in Fortran order."""
    return buffer.array is not None and buffer.array.flags.fnc


def _takes_order(target: Buffer, source: Buffer) -> bool:
    return bool(source.layout & FORTRAN) and target.nbytes == source.nbytes == source.size


def copy_slices(into: Span, source: Buffer, slice_size: int) -> Iterator[None]:
    """Copy a whole message, pausing between slices."""
    position = 0
    while position < source.size:
        if position:
            yield
        piece = source.piece(position, slice_size)
        into.write(position, piece, 0, piece.nbytes)
        position += piece.nbytes


def private_copy(source: Buffer, slice_size: int) -> tuple[Buffer, Iterator[None]]:
    """A buffer of private memory, and the copying that is to make it equal ``source``."""
    private = Buffer()
    private.cover(fresh(source.size), 0, source.size, source.element)
    private.layout, private.shape = source.layout, source.shape
    return private, copy_slices(private, source, slice_size)
