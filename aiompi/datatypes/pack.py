"""`Datatype.Pack`, `Unpack` and their external forms. A call that fails writes nothing."""

from typing import Any

from aiompi._util.arguments import at_least
from aiompi.datatypes import external32
from aiompi.datatypes.arrays import native
from aiompi.datatypes.base import DatatypeBase
from aiompi.datatypes.buffers import Buffer
from aiompi.datatypes.decoder import decode, parse_buffer
from aiompi.datatypes.named import BYTE
from aiompi.datatypes.specs import SpecMemory, is_number
from aiompi.errors import ArgumentValueError, ErrorClass, MPIError


def transfer(name: str, datatype: DatatypeBase, items: Any, packed: Any, position: Any) -> int:
    """Move between ``items`` and ``packed`` from ``position`` on. Return where that ended."""
    unpacking, external = name.startswith("Unpack"), name.endswith("_external")
    try:
        data = _items(datatype, items, unpacking)
        signature = datatype._definition.typemap.signature
        nbytes = data.size
        if external and nbytes:
            nbytes = nbytes // signature.size * signature.external_size
        start = at_least(0, position, "the position", ErrorClass.ARG)
        stream = _stream(packed, start, nbytes, not unpacking)
        source, target = (stream, data) if unpacking else (data, stream)
        if source.overlaps(target):
            source = _copy_of(source)
        if external:
            (external32.decode if unpacking else external32.encode)(signature, source, target)
        else:
            source.read_into(0, target, 0, nbytes)
    except MPIError as error:
        error.args = (f"{name}: {error}",)
        raise
    return start + nbytes


def _items(datatype: DatatypeBase, spec: Any, writable: bool) -> Buffer:
    datatype._ready()
    if isinstance(spec, list | tuple):
        if len(spec) != 2 or is_number(spec[0]):
            raise ArgumentValueError("give the items as buf or [buf, count]", ErrorClass.BUFFER)
        return native(parse_buffer([*spec, datatype], writable))
    buffer = decode(spec, datatype, -1, 0, writable)
    if buffer is None:
        spec_memory = SpecMemory(spec, writable)
        nbytes, extent = spec_memory.array.nbytes, datatype.extent
        count = nbytes // extent if 0 < extent <= nbytes else spec_memory.count(datatype)
        buffer = native(spec_memory.take(0, count, datatype))
    return buffer


def _stream(spec: Any, start: int, nbytes: int, writable: bool) -> Buffer:
    if isinstance(spec, list | tuple):
        raise ArgumentValueError(
            "give the packed buffer alone, without a count or a datatype", ErrorClass.BUFFER
        )
    whole = parse_buffer([spec, BYTE], writable)
    if start + nbytes > whole.size:
        raise ArgumentValueError(
            f"the items take {nbytes} bytes from position {start} on, but the packed buffer has "
            f"{whole.size}",
            ErrorClass.TRUNCATE,
        )
    return whole.window(start, nbytes, whole.element)


def _copy_of(buffer: Buffer) -> Buffer:
    copy = Buffer()
    copy.allocate(buffer.size)
    copy.size = buffer.size
    buffer.read_into(0, copy, 0, buffer.size)
    return copy
