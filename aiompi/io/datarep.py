"""Data representations, and `UserData`: a call's buffer as the bytes that the file holds."""

from collections.abc import Callable
from typing import Any

import numpy as np

from aiompi._util.arguments import at_least, text
from aiompi.comm.environment import MAX_DATAREP_STRING
from aiompi.datatypes import external32
from aiompi.datatypes.base import COMBINER_STRUCT, DatatypeBase, DatatypeDefinition
from aiompi.datatypes.buffers import Buffer
from aiompi.datatypes.constructors import TYPEMAP_BUILDERS
from aiompi.datatypes.datatype import Datatype
from aiompi.datatypes.decoder import parse_buffer
from aiompi.datatypes.dtypes import datatype_of
from aiompi.datatypes.elements import UNTYPED, compatible, element_name
from aiompi.datatypes.named import BYTE, NAMED
from aiompi.datatypes.typemap import Signature, TypeMap
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass, MPIError
from aiompi.io.blocks import Bytes
from aiompi.leaf.memory import Span

Converter = Callable[[memoryview, Datatype, int, memoryview, int], None]


class Datarep:
    """A representation other than this host's. This base class is ``external32``."""

    def size_of(self, signature: Signature) -> int:
        """The bytes that one repeat of ``signature`` takes in a file."""
        return signature.external_size

    def encode(self, signature: Signature, source: Buffer, target: Bytes) -> None:
        """Convert whole repeats of ``signature`` for the file."""
        external32.encode(signature, source, parse_buffer(target, True))

    def decode(self, signature: Signature, source: Bytes, target: Buffer) -> None:
        """The reverse of `encode`."""
        external32.decode(signature, parse_buffer(source, False), target)

    def typemap_of(self, definition: DatatypeDefinition) -> TypeMap:
        """A type's layout in a file: its constructors, applied to elements of the file's sizes."""
        if definition.combiner not in TYPEMAP_BUILDERS:
            own = definition.typemap
            return BYTE._map().repeated(own.size and own.repeats * self.size_of(own.signature), 1)
        known = {each: self.typemap_of(each) for each in set(definition.inputs)}
        olds = [known[each] for each in definition.inputs]
        old = olds if definition.combiner == COMBINER_STRUCT else olds[0]
        return TYPEMAP_BUILDERS[definition.combiner](old, **definition.arguments)


class UserDatarep(Datarep):
    """A representation from `Register_datarep`."""

    def __init__(self, name: str, read_fn: Any, write_fn: Any, extent_fn: Any) -> None:
        self.name, self.read_fn, self.write_fn, self.extent_fn = name, read_fn, write_fn, extent_fn
        self.basic_types: dict[Signature, tuple[Datatype, int]] = {}

    def _call(self, function: Any, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            message = f"a function of the data representation {self.name!r} raised {error!r}"
            raise MPIError(message, ErrorClass.CONVERSION) from error

    def _basic_type(self, basic: Signature) -> tuple[Datatype, int]:
        """The predefined type with this signature, and its size in a file."""
        if basic not in self.basic_types:
            named = (each for each in NAMED.values() if each and each._map().signature is basic)
            datatype = Datatype(next(named, None) or datatype_of(basic.dtype))
            extent = self._call(self.extent_fn, datatype)
            what = f"the result of the extent_fn of {self.name!r}"
            self.basic_types[basic] = datatype, at_least(1, extent, what, ErrorClass.CONVERSION)
        return self.basic_types[basic]

    def size_of(self, signature: Signature) -> int:
        if signature.parts:
            return sum(self.size_of(part) * count for part, count in signature.parts)
        return self._basic_type(signature)[1]

    def encode(self, signature: Signature, source: Buffer, target: Bytes) -> None:
        packed = np.empty(source.size, np.uint8)
        source.read_into(0, Span(packed), 0, source.size)
        self._convert(signature, packed, target, True)

    def decode(self, signature: Signature, source: Bytes, target: Buffer) -> None:
        packed = np.zeros(target.size, np.uint8)
        self._convert(signature, packed, source, False)
        target.write(0, Span(packed), 0, target.size)

    def _convert(self, signature: Signature, native: Bytes, stored: Bytes, writing: bool) -> None:
        function = self.write_fn if writing else self.read_fn
        userbuf, filebuf = native.data, stored.data
        for basic, count in signature.runs(len(native) // signature.size):
            datatype, extent = self._basic_type(basic)
            here, there = userbuf[: count * basic.size], filebuf[: count * extent]
            if function is not None:
                self._call(function, here, datatype, count, there, 0)
            else:
                target, source = (there, here) if writing else (here, there)
                self._call(target.__setitem__, slice(None), source)
            userbuf, filebuf = userbuf[len(here) :], filebuf[len(there) :]


DATAREPS: dict[str, Datarep | None] = {"native": None, "internal": None, "external32": Datarep()}
PREDEFINED = len(DATAREPS)


def Register_datarep(
    datarep: str,
    read_fn: Converter | None,
    write_fn: Converter | None,
    extent_fn: Callable[[Datatype], int],
) -> None:
    """Define a data representation for `File.Set_view`, in this process.

    The conversion functions are called as ``fn(userbuf, datatype, count, filebuf, position)``. Each
    call converts ``count`` consecutive elements of one predefined ``datatype`` between two
    memoryviews, and ``position`` is 0. They run in the file's thread, and must not call
    MPI to communicate. If one raises, the file call raises ``ERR_CONVERSION``.

    Args:
        datarep: The new name.
        read_fn: Converts from ``filebuf`` to ``userbuf``. None copies the bytes.
        write_fn: Converts from ``userbuf`` to ``filebuf``. None copies the bytes.
        extent_fn: Returns the bytes that one element of a predefined type takes in a file.

    Raises:
        MPIError: The name is in use (``ERR_DUP_DATAREP``), or an argument is bad.
    """
    name = text(datarep, "Register_datarep: datarep", MAX_DATAREP_STRING, ErrorClass.ARG)
    if not all(map(callable, [extent_fn, *(fn for fn in (read_fn, write_fn) if fn is not None)])):
        raise ArgumentTypeError("Register_datarep: read_fn, write_fn or extent_fn is no function")
    if name in DATAREPS:
        raise ArgumentValueError(
            f"Register_datarep: {name!r} is already defined", ErrorClass.DUP_DATAREP
        )
    DATAREPS[name] = UserDatarep(name, read_fn, write_fn, extent_fn)


class UserData:
    """A buffer as the ``size`` bytes that the file holds for it. Any range can be copied.

    ``is_plain``: the buffer's memory is exactly these bytes, so it needs no copy.
    """

    calls_user = False
    """Whether a copy runs the program's code. It is then made in the file's thread."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer, self.size, self.is_plain = buffer, buffer.size, buffer.nbytes == buffer.size

    def plain(self) -> Bytes:
        """The memory of a plain buffer."""
        return np.frombuffer(self.buffer.view(0, self.size), np.uint8)

    def load(self, position: int, target: Bytes) -> None:
        """Copy bytes out of the buffer."""
        self.buffer.read_into(position, Span(target), 0, len(target))

    def store(self, position: int, source: Bytes) -> None:
        """Copy bytes into the buffer. No byte may be stored twice."""
        self.buffer.write(position, Span(source), 0, len(source))

    def bytes_in_memory(self, nbytes: int) -> int:
        """How much of the buffer the first ``nbytes`` fill."""
        return nbytes


class ConvertedData(UserData):
    """`UserData` in another representation. It converts records: whole repeats of a signature."""

    def __init__(
        self, buffer: Buffer, datatype: DatatypeBase, datarep: Datarep, etype: DatatypeBase
    ) -> None:
        signature, expected = datatype._map().signature, etype._map().signature
        if expected.element == signature.element != UNTYPED and not buffer.size % expected.size:
            # An int64 array is LONG by itself, which external32 makes shorter than INT64_T.
            signature = expected
        elif not compatible(signature.element, expected.element):
            raise ArgumentValueError(
                f"the buffer holds {element_name(signature.element)}, but the view's etype "
                f"{element_name(expected.element)}; they must match where data are converted",
                ErrorClass.TYPE,
            )
        self.buffer, self.datarep, self.signature, self.is_plain = buffer, datarep, signature, False
        self.calls_user = isinstance(datarep, UserDatarep)
        self.record_size = datarep.size_of(signature)
        self.size = buffer.size // signature.size * self.record_size
        self.encoded: tuple[int, int, Bytes] = 0, 0, np.empty(0, np.uint8)
        """The records that were converted last. One record may take many calls of `load`."""
        self.partial: dict[int, tuple[Bytes, int]] = {}
        """The records of which `store` has had only a part, each with the bytes that it lacks."""

    def _records(self, first: int, stop: int) -> Buffer:
        size = self.signature.size
        return self.buffer.window(first * size, (stop - first) * size, self.buffer.element)

    def load(self, position: int, target: Bytes) -> None:
        first, skipped = divmod(position, self.record_size)
        stop = -(-(position + len(target)) // self.record_size)
        if self.encoded[:2] != (first, stop):
            records = np.zeros((stop - first) * self.record_size, np.uint8)
            self.datarep.encode(self.signature, self._records(first, stop), records)
            self.encoded = first, stop, records
        target[:] = self.encoded[2][skipped : skipped + len(target)]

    def store(self, position: int, source: Bytes) -> None:
        size = self.record_size
        while len(source):
            first, skipped = divmod(position, size)
            if not skipped and len(source) >= size:
                count = len(source) // size
                taken = count * size
                records = self._records(first, first + count)
                self.datarep.decode(self.signature, source[:taken], records)
            else:
                taken = min(len(source), size - skipped)
                record, lacking = self.partial.pop(first, (np.empty(size, np.uint8), size))
                record[skipped : skipped + taken] = source[:taken]
                if lacking == taken:
                    self.datarep.decode(self.signature, record, self._records(first, first + 1))
                else:
                    self.partial[first] = record, lacking - taken
            position, source = position + taken, source[taken:]

    def bytes_in_memory(self, nbytes: int) -> int:
        return nbytes // self.record_size * self.signature.size
