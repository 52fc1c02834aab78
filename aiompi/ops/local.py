"""`Op.Reduce_local`. It is compiled, and loaded on first use."""

from typing import Any

from aiompi.datatypes.arrays import native
from aiompi.datatypes.buffers import may_be_retyped
from aiompi.datatypes.decoder import parse_buffer
from aiompi.datatypes.device import on_host
from aiompi.errors import ArgumentValueError, ErrorClass
from aiompi.ops.reducer import OpBase

SLICE_SIZE = 64 * 1024
"""Noncontiguous buffers are packed and combined this many bytes at a time, which stay in cache."""


def reduce_local(op: OpBase, inbuf: Any, inoutbuf: Any) -> None:
    """Store ``inbuf`` combined with ``inoutbuf`` into ``inoutbuf``."""
    source, target = parse_buffer(inbuf, False), parse_buffer(inoutbuf, True)
    if source.nbytes != source.size or target.nbytes != target.size:
        source, target = on_host(source), on_host(target)
    alike = source.datatype._element == target.datatype._element
    if source.size != target.size or (source.size and not alike):
        raise ArgumentValueError(
            f"Reduce_local: inbuf has {source.size} bytes of {source.datatype._label()}, but "
            f"inoutbuf {target.size} bytes of {target.datatype._label()}",
            ErrorClass.COUNT if alike else ErrorClass.TYPE,
        )
    reducer = op._reducer(target.datatype)
    if may_be_retyped(source):
        op._check_label(source.array, source.datatype)
    if may_be_retyped(target):
        op._check_label(target.array, target.datatype)
    left, right = source, target
    if source.layout or target.layout:
        by_index = source.shape == target.shape != 0
        left, right = native(source, by_index), native(target, by_index)
    step, at = target.size, 0
    if not (left.nbytes and right.nbytes) and not source.overlaps(target):
        step = max(1, SLICE_SIZE // reducer.unit) * reducer.unit
    while at < target.size:
        reducer.apply_scattered(right, at, left, at, right, at, min(step, target.size - at))
        at += step
