"""`Datatype.Pack`, `Unpack` and their external forms. A call that fails writes nothing."""

from typing import Any

from aiompi._util.arguments import at_least
from aiompi.datatypes import external32
from aiompi.datatypes.arrays import native
from aiompi.datatypes.base import DatatypeBase
from aiompi.datatypes.buffers import Buffer, layout_of
from aiompi.datatypes.dataloop import LIMIT
from aiompi.datatypes.decoder import decode, parse_buffer
from aiompi.datatypes.device import on_host
from aiompi.datatypes.named import BYTE
from aiompi.datatypes.specs import SpecMemory, is_number
from aiompi.errors import ArgumentValueError, ErrorClass, MPIError
from aiompi.leaf.memory import count_of


def transfer(
    datatype: DatatypeBase, items: Any, packed: Any, position: Any, unpack: bool, external: bool
) -> int:
    """Move between ``items`` and ``packed`` from ``position`` on. Return where that ended."""
    try:
        data = _items(datatype, items, unpack)
        nbytes = data.size
        if external:
            signature = datatype._definition.typemap.signature
            nbytes = nbytes // max(1, signature.size) * signature.external_size
        start = count_of(position)
        if start < 0:
            start = min(at_least(0, position, "the position", ErrorClass.ARG), LIMIT)
        whole = _stream(packed, not unpack)
        if nbytes > whole.size - start:
            raise ArgumentValueError(
                f"the items take {nbytes} bytes from position {position} on, but the packed buffer "
                f"has {whole.size}",
                ErrorClass.TRUNCATE,
            )
        stream = whole.window(start, nbytes, whole.element)
        source, target = stream if unpack else data, data if unpack else stream
        if source.overlaps(target):
            source = _copy_of(source)
        if external:
            (external32.decode if unpack else external32.encode)(signature, source, target)
        else:
            source.read_into(0, target, 0, nbytes)
    except MPIError as error:
        error.args = (f"{'Unpack' if unpack else 'Pack'}{'_external' * external}: {error}",)
        raise
    return start + nbytes


def _items(datatype: DatatypeBase, spec: Any, writable: bool) -> Buffer:
    layout_of(datatype)
    if isinstance(spec, (list, tuple)):
        if len(spec) != 2 or is_number(spec[0]):
            raise ArgumentValueError("give the items as buf or [buf, count]", ErrorClass.BUFFER)
        return native(on_host(parse_buffer([*spec, datatype], writable)))
    buffer = decode(spec, datatype, -1, 0, writable)
    if buffer is not None:
        return buffer
    spec_memory = SpecMemory(spec, writable)
    nbytes, extent = spec_memory.array.nbytes, datatype.extent
    count = nbytes // extent if 0 < extent <= nbytes else spec_memory.count(datatype)
    return native(spec_memory.take(0, count, datatype))


def _stream(spec: Any, writable: bool) -> Buffer:
    if isinstance(spec, (list, tuple)):
        raise ArgumentValueError(
            "give the packed buffer alone, without a count or a datatype", ErrorClass.BUFFER
        )
    buffer = decode(spec, BYTE, -1, 0, writable)
    return on_host(parse_buffer([spec, BYTE], writable)) if buffer is None else buffer


def _copy_of(buffer: Buffer) -> Buffer:
    copy = Buffer()
    copy.allocate(buffer.size)
    copy.size = buffer.size
    buffer.read_into(0, copy, 0, buffer.size)
    return copy
