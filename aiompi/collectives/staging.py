"""Stands flat, native memory in for a collective's arrays that are neither."""

from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING

from aiompi.datatypes.buffers import NOTHING, Buffer
from aiompi.datatypes.layout import (
    FORTRAN,
    STRIDED,
    SWAPPED,
    gather_native,
    needs_rearranging,
    rearrange,
)
from aiompi.leaf.memory import Span

if TYPE_CHECKING:
    from aiompi.collectives.data import BufferData


def fresh(nbytes: int) -> Span:
    """New memory, whose contents are undefined."""
    span = Span()
    span.allocate(nbytes)
    return span


def stage(data: "BufferData") -> Iterator[None] | None:
    """Set ``input`` and ``output`` now, and return the copying that is to fill them."""
    source, target = data.source, data.target
    if data.relays_layout:
        if target.layout & STRIDED:
            data.output = fresh(target.size)
        return None
    if data.reducer is not None and (target is NOTHING or source.shape == target.shape):
        data.shape = source.shape  # so both are taken in index order
    unusual = STRIDED | SWAPPED | (FORTRAN if data.shape else 0)
    copies = []
    if target.layout & unusual:
        data.output = fresh(target.size)
        # What the call does not write must survive the copy back.
        copies.append(_flatten(data, target, data.output))
    if source is target and not data.snapshot:
        data.input = Span()
        data.input.narrow(data.output, data.input_start, target.size - data.input_start)
    elif data.snapshot or source.layout & unusual:
        data.input = fresh(source.size)
        copies.append(_flatten(data, source, data.input))
    return chain(*copies) if copies else None


def _flatten(data: "BufferData", buffer: Buffer, into: Span) -> Iterator[None]:
    if buffer.layout == 0:
        return copy_slices(into, buffer, data.slice_size)
    return gather_native(buffer.array, into.view(0, buffer.size), data.shape != 0, data.slice_size)


def unstage(data: "BufferData") -> Iterator[None]:
    """Move the result into the caller's array, in that array's own layout."""
    target, staged = data.target, data.output
    sent = (data.element if data.relays_layout else target.element, data.layout, data.shape)
    if staged is target:
        if not needs_rearranging(sent, (target.element, target.layout, target.shape)):
            return
        staged = fresh(target.size)
        yield from copy_slices(staged, target, data.slice_size)
    array = target.as_array() if target.array is None else target.array
    yield from rearrange(staged.view(0, target.size), sent, array, target.shape, data.slice_size)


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
    return private, copy_slices(private, source, slice_size)
