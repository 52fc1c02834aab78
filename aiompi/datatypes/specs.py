"""The rare buffer specs and the errors of wrong ones, for `aiompi.datatypes.decoder`."""

import ctypes
import inspect
import os
import re
from types import SimpleNamespace
from typing import Any

import numpy as np

from aiompi._util.arguments import at_least
from aiompi.datatypes import base, dlpack
from aiompi.datatypes.arrays import in_index_order, item_dataloop
from aiompi.datatypes.base import DatatypeBase
from aiompi.datatypes.buffers import (
    IN_PLACE,
    Buffer,
    NoncontiguousBuffer,
    items_of,
    over,
    overlapping,
)
from aiompi.datatypes.buffers import InPlace as InPlace  # pickles of 0.1.0 name it here
from aiompi.datatypes.dataloop import Dataloop, check_range
from aiompi.datatypes.device import DeviceArrayError, current_staging
from aiompi.datatypes.dtypes import datatype_of, from_code, has_foreign_fields, whole_item
from aiompi.datatypes.elements import (
    FOREIGN_FIELDS,
    FORTRAN,
    SWAPPED,
    UNCHECKED,
    UNTYPED,
    Array,
    is_mixed,
    word_of,
)
from aiompi.datatypes.named import BYTE, NAMED, UNSIGNED_CHAR
from aiompi.errors import (
    ArgumentTypeError,
    ArgumentValueError,
    ErrorClass,
    MPIError,
    UnsupportedError,
)
from aiompi.leaf import blocking
from aiompi.leaf.memory import Span, shape_code

FIRST_PAGE = 4096
BY_ADDRESS = base.COMBINER_STRUCT, base.COMBINER_HINDEXED, base.COMBINER_HINDEXED_BLOCK
"""In mpi4py, such a type may reach other objects by the differences of their addresses."""
SPEC_FORMS = "buf, [buf, datatype], [buf, count, datatype] or [buf, count, offset, datatype]"


class BottomType(int):
    """The type of ``BOTTOM``: a buffer in which displacements are addresses."""

    __module__ = "aiompi"

    def __new__(cls, address: int = 0) -> "BottomType":
        return BOTTOM  # it is compared by identity

    def __reduce__(self) -> str:
        return "BOTTOM"

    def __repr__(self) -> str:
        return "BOTTOM"


BOTTOM: BottomType = int.__new__(BottomType, 0)


def parse_spec(spec: Any, writable: bool) -> Buffer:
    """The buffer for a spec that the decoder does not take, or an argument error.

    For a device array, that is a `StagedBuffer` unless a `Staging` is current.
    """
    try:
        return _parse_spec(spec, writable)
    except DeviceArrayError:
        from aiompi.datatypes.cuda.buffer import Staging
    with Staging(pipelined=True) as staging:
        buffer = _parse_spec(spec, writable)
    return staging.on_device([buffer], writable)[0] if buffer.size else buffer


def _parse_spec(spec: Any, writable: bool) -> Buffer:
    if blocking.in_call() and _is_empty(spec):
        spec = [None, BYTE]
    source, count, offset, given = split_spec(spec)
    spec_memory = SpecMemory(source, writable)
    if given is None and spec_memory.unmapped is not None:
        raise ArgumentTypeError(
            f"no predefined datatype is {spec_memory.unmapped}; give a datatype", ErrorClass.TYPE
        )
    plain = count is None and given is None and not spec_memory.unchecked
    if plain and isinstance(offset, int) and offset == 0:
        return spec_memory.bare()
    datatype = spec_memory.own_type if given is None else given
    start = at_least(0, offset, "the offset", ErrorClass.DISP) * datatype.extent
    if count is None:
        count = spec_memory.count(datatype, start)
    return spec_memory.take(start, at_least(0, count, "the count", ErrorClass.COUNT), datatype)


def _is_empty(spec: Any) -> bool:
    """mpi4py looks at no datatype if the count is 0, and takes ``BOTTOM`` to hold no items."""
    if not (isinstance(spec, list | tuple) and spec[1:] and isinstance(spec[-1], DatatypeBase)):
        return False
    return spec[0] is BOTTOM if len(spec) == 2 else type(spec[1]) is int and spec[1] == 0


class SpecMemory:
    """The memory of a spec, from which buffers are taken.

    Displacements count a contiguous array's bytes in memory order, and a view's in index order.
    """

    def __init__(self, source: Any, writable: bool) -> None:
        self.absolute = source is BOTTOM
        self.staging = current_staging.get()
        self.device_array: Any = None
        if self.staging is not None and _is_on_device(source):
            self.device_array = self.staging.array_of(source, writable)
            source = self.device_array.mirror
        self.array, self.own_type = as_array(None if self.absolute else source, writable)
        self.writable, self.unchecked = writable, blocking.in_call()
        self.unmapped: str | None = None
        if self.unchecked:
            self._take_as_bytes()
        flags = self.array.flags
        self.fortran = flags.f_contiguous and not flags.c_contiguous
        self.ordered = self.array.T if self.fortran else self.array

    def _take_as_bytes(self) -> None:
        """Follow mpi4py, which sees contiguous bytes and knows only predefined element types."""
        dtype = self.array.dtype
        if not self.array.flags.forc:
            raise ArgumentValueError("the buffer is not contiguous", ErrorClass.BUFFER)
        if not dtype.isnative or dtype.kind in "mM":
            self.unmapped = f"{dtype}, which the buffer protocol can't describe"
        elif dtype in ("S1", "U1"):
            self.own_type = from_code(dtype.kind)
        elif self.own_type._definition.key not in NAMED:
            self.unmapped = str(dtype)
        elif self.own_type is BYTE:
            self.own_type = UNSIGNED_CHAR
        self.array = _bytes_of(self.array)

    def _widen(self) -> int:
        """Go over to the array that this one is a view of, and return where the view starts.

        mpi4py programs give ``a[0, j:]`` with a type that selects the whole column ``j`` of ``a``.
        """
        whole = self.array
        while isinstance(whole.base, np.ndarray) and whole.base.flags.forc:
            whole = whole.base
        offset = self.array.ctypes.data - whole.ctypes.data
        self.array = self.ordered = _bytes_of(whole)
        return offset

    def bare(self) -> Buffer:
        """The whole array, with its own type and shape."""
        if self.absolute:
            raise ArgumentValueError("with BOTTOM, give a count and a datatype", ErrorClass.COUNT)
        buffer = self._items(0, self.array.size if self.array.itemsize else 0, self.own_type)
        buffer.array, buffer.shape = self.array, shape_code(self.array)
        buffer.layout |= FORTRAN if self.fortran else 0
        return buffer

    def bounds(self, element: int) -> Buffer:
        """A buffer of all the array's bytes, to check whether another buffer overlaps it."""
        buffer = in_index_order(self.ordered, whole_item(self.array.itemsize), element)
        buffer.array = self.array
        return buffer

    def count(self, datatype: DatatypeBase, start: int = 0) -> int:
        """How many items there are from byte ``start`` on, if that is a whole number."""
        nbytes, extent = max(0, self.array.nbytes - start), datatype.extent
        if self.absolute or (nbytes and extent <= 0):
            what = "BOTTOM" if self.absolute else f"{datatype._label()} of extent {extent}"
            raise ArgumentValueError(f"with {what}, give a count", ErrorClass.COUNT)
        if nbytes and nbytes % extent:
            raise ArgumentValueError(
                f"{nbytes} bytes are not a whole number of {datatype._label()}, of {extent} bytes "
                "each; give a count",
                ErrorClass.COUNT,
            )
        return nbytes and nbytes // extent

    def take(self, start: int, count: int, datatype: DatatypeBase) -> Buffer:
        """``count`` items from byte ``start`` on, or an argument error."""
        check_range(start, count)
        item_layout, array = datatype._ready(), self.array
        dataloop = items_of(item_layout, count)
        if self.absolute:
            return self._finish(_at_address(start, dataloop, item_layout.element), datatype)
        low, high = start + dataloop.low, start + dataloop.high
        if (low < 0 or high > array.nbytes) and self.unchecked and array.size:
            view, skipped = self.array, self._widen()
            try:
                if self.array.nbytes > view.nbytes:
                    return self.take(start + skipped, count, datatype)
            finally:
                self.array = self.ordered = view
            if count == 1 and datatype.combiner in BY_ADDRESS:
                buffer = _at_address(view.ctypes.data + start, dataloop, item_layout.element)
                return self._finish(buffer, datatype)
        if low < 0 or high > array.nbytes:
            holds = f"{array.nbytes} bytes"
            if item_layout.dense and item_layout.extent:
                holds = f"{array.nbytes // item_layout.extent} of {datatype._label()} in {holds}"
            offset = (
                f" at offset {start // item_layout.extent}" if start and item_layout.extent else ""
            )
            raise ArgumentValueError(
                f"count {count} of {datatype._label()}{offset} reaches outside the buffer, which "
                f"holds {holds}: it needs bytes {low} to {high}",
                ErrorClass.COUNT,
            )
        by_item = item_layout.extent == array.itemsize != 0 and start % item_layout.extent == 0
        if has_foreign_fields(array.dtype) and item_layout.element != UNTYPED:
            if not (by_item and datatype._describe() == self.own_type._describe()):
                raise ArgumentValueError(
                    f"records of {array.dtype} have fields of the other byte order, so they can't "
                    f"be read as {datatype._label()}; pass the array without a datatype",
                    ErrorClass.TYPE,
                )
            return self._items(start // item_layout.extent, count, datatype)
        if array.flags.forc or item_layout.dense or not dataloop.size:
            flat = in_index_order(self.ordered, whole_item(array.itemsize), item_layout.element)
            if item_layout.dense or not dataloop.size:
                return self._finish(
                    flat.window(start, dataloop.size, item_layout.element), datatype
                )
            return self._finish(over(flat, start, dataloop, item_layout.element), datatype)
        if not (
            by_item
            and item_layout.dataloop.low >= 0
            and item_layout.dataloop.high <= item_layout.extent
        ):
            raise ArgumentValueError(
                f"{datatype._label()} has gaps, and so has this view of an array; give the type "
                "a contiguous array, or pass the view alone",
                ErrorClass.BUFFER,
            )
        whole = in_index_order(array, item_layout.dataloop, item_layout.element)
        position = start // item_layout.extent * datatype._size
        return self._finish(whole.window(position, dataloop.size, item_layout.element), datatype)

    def _items(self, first: int, count: int, datatype: DatatypeBase) -> Buffer:
        """Some of the array's own items."""
        position, nbytes, element = (
            first * datatype._size,
            count * datatype._size,
            datatype._element,
        )
        buffer = in_index_order(self.ordered, item_dataloop(self.array, True), element)
        if nbytes != buffer.size:
            buffer = buffer.window(position, nbytes, element)
        if (
            self.writable
            and isinstance(buffer, NoncontiguousBuffer)
            and has_foreign_fields(self.array.dtype)
        ):
            raw = in_index_order(self.ordered, item_dataloop(self.array, False), element)
            buffer.raw, buffer.layout = raw.window(position, nbytes, element), FOREIGN_FIELDS
        return self._finish(buffer, datatype)

    def _finish(self, buffer: Buffer, datatype: DatatypeBase) -> Buffer:
        if (
            self.writable
            and isinstance(buffer, NoncontiguousBuffer)
            and overlapping(buffer.dataloop)
        ):
            raise ArgumentValueError(
                f"the receive buffer's items of {datatype._label()} overlap, so some of the data "
                "would be lost; check the strides, displacements and extent",
                ErrorClass.TYPE,
            )
        buffer.datatype, buffer.array = datatype, None if self.absolute else self.array
        if self.unchecked:
            buffer.array, buffer.element = None, UNCHECKED
        dtype, word = self.array.dtype, word_of(buffer.element)
        if not dtype.isnative and dtype.names is None and (word > 1 or is_mixed(buffer.element)):
            if word != word_of(self.own_type._element):
                raise ArgumentValueError(
                    f"an array of {dtype} has the other byte order, so it can't be read as "
                    f"{datatype._label()}, whose words have another width; use BYTE",
                    ErrorClass.TYPE,
                )
            buffer.layout |= SWAPPED
        if self.device_array is not None:
            self.staging.note(self.device_array, buffer, self.writable)
        return buffer


def _bytes_of(contiguous: Array) -> Array:
    return contiguous.ravel("K").view(np.uint8) if contiguous.nbytes else np.empty(0, np.uint8)


def _at_address(start: int, dataloop: Dataloop, element: int) -> Buffer:
    low = start + dataloop.low
    if not dataloop.size:
        return over(Span(), 0, dataloop, element)
    if low < FIRST_PAGE:
        raise ArgumentValueError(
            f"with BOTTOM, displacements are addresses from Get_address; {low} is none",
            ErrorClass.BUFFER,
        )
    memory = Span((ctypes.c_char * (dataloop.high - dataloop.low)).from_address(low))
    return over(memory, -dataloop.low, dataloop, element)


def is_number(source: Any) -> bool:
    """Whether a spec begins with a number, and so is a list of data rather than a spec."""
    return isinstance(source, int | float) and source is not BOTTOM


def split_spec(spec: Any) -> tuple[Any, Any, Any, DatatypeBase | None]:
    """The buffer, count, offset and datatype that a spec gives, unchecked but for the type."""
    if not isinstance(spec, list | tuple):
        return spec, None, 0, None
    if not 2 <= len(spec) <= 4 or is_number(spec[0]):
        raise ArgumentTypeError(
            f"a {type(spec).__name__} of {len(spec)} items is not a buffer spec: give "
            f"{SPEC_FORMS}, or use the lower-case method for Python objects",
            ErrorClass.BUFFER,
        )
    source, *rest = spec
    typed = len(rest) > 1 or isinstance(rest[-1], DatatypeBase | str)
    given = rest.pop() if typed else None
    datatype = None if given is None else as_datatype(given)
    if len(rest) == 1 and isinstance(rest[0], list | tuple) and len(rest[0]) == 2:
        rest = list(rest[0])
    count, offset = [*rest, None, None][:2]
    return source, count, 0 if offset is None else offset, datatype


def as_datatype(given: Any) -> DatatypeBase:
    """A datatype or a type code as a datatype, or an argument error."""
    if isinstance(given, str):
        return from_code(given)
    if isinstance(given, DatatypeBase):
        given._ready()
        return given
    raise ArgumentTypeError(
        f"the datatype is {given!r}; give one such as aiompi.DOUBLE", ErrorClass.TYPE
    )


def as_array(source: Any, writable: bool) -> tuple[Array, DatatypeBase]:
    """An array over the memory of ``source``, and the datatype of its elements."""
    array, untyped = view_as_array(source)
    if array.dtype.hasobject:
        raise ArgumentTypeError(
            f"an array of dtype {array.dtype} holds Python objects; use the lower-case method",
            ErrorClass.BUFFER,
        )
    if writable and not array.flags.writeable and array.size:
        raise ArgumentValueError(
            f"the receive buffer, a {type(source).__name__}, is read-only; "
            "give a writable array or a bytearray",
            ErrorClass.BUFFER,
        )
    return array, BYTE if untyped or not array.itemsize else datatype_of(array.dtype)


def view_as_array(source: Any) -> tuple[Array, bool]:
    """An array over the memory of ``source``, and whether that is untyped bytes."""
    if isinstance(source, np.ndarray):
        return np.asarray(source), False
    if source is None:
        return np.empty(0, np.uint8), True
    if source is IN_PLACE or source is BOTTOM:
        name = "BOTTOM" if source is BOTTOM else "IN_PLACE"
        raise ArgumentValueError(f"{name} is not allowed for this buffer", ErrorClass.BUFFER)
    if isinstance(source, np.generic):
        array = np.asarray(source)
        array.flags.writeable = False
        return array, False
    try:
        view = memoryview(source)
    except TypeError:
        # Only Python 3.12 and later call it by themselves.
        if hasattr(source, "__buffer__") and not _is_on_device(source):
            return view_as_array(source.__buffer__(0))
        return _from_dlpack(source), False
    except (ValueError, BufferError) as error:
        raise (DeviceArrayError() if _is_on_device(source) else _unusable(source, error)) from error
    try:
        return np.asarray(view), view.format in ("B", "c")
    except (ValueError, RuntimeError) as error:  # a format that numpy lacks, such as a pointer's
        if not view.c_contiguous or "O" in re.sub(":[^:]*:", "", view.format):
            raise _unusable(source, error) from error
        return np.frombuffer(view, np.uint8), True


def _unusable(source: Any, error: Exception) -> ArgumentValueError:
    return ArgumentValueError(
        f"this {type(source).__name__} can't be a buffer: {error}", ErrorClass.BUFFER
    )


def _is_on_device(source: Any) -> bool:
    """Whether it is a CUDA array. As in mpi4py, DLPack comes before the CUDA Array Interface."""
    try:
        if hasattr(source, "__dlpack__"):
            return source.__dlpack_device__()[0] in (dlpack.CUDA, dlpack.CUDA_MANAGED)
        if not hasattr(source, "__cuda_array_interface__"):
            return False
    except Exception as error:  # each producer refuses in a way of its own
        raise _unusable(source, error) from error
    if not blocking.in_call() or (array := _on_host(source)) is None:
        return True
    from aiompi.datatypes.cuda.driver import device_at

    try:  # mpi4py takes any address. But managed memory too has a stream to wait for.
        return device_at(array.ctypes.data) is not None
    except (MPIError, BufferError):
        return False


def _on_host(source: Any) -> Array | None:
    """The array of a ``__cuda_array_interface__`` whose memory this process can read."""
    interface = getattr(source, "__cuda_array_interface__", None)
    if interface is None:
        return None
    try:
        array = np.asarray(SimpleNamespace(__array_interface__=dict(interface), owner=source))
    except (TypeError, ValueError) as error:
        raise _unusable(source, error) from error
    reader, writer = os.pipe()
    try:  # the kernel refuses a device's address, where a read here would crash
        os.write(writer, (ctypes.c_char * min(1, array.nbytes)).from_address(array.ctypes.data))
    except OSError:
        return None
    finally:
        os.close(reader)
        os.close(writer)
    return array


def _from_dlpack(source: Any) -> Array:
    try:
        if hasattr(source, "__dlpack__") and dlpack.is_on_host(source):
            return dlpack.as_array(source)
    except Exception as error:  # each producer refuses in a way of its own
        raise _unusable(source, error) from error
    if _is_on_device(source):
        raise DeviceArrayError
    if blocking.in_call() and (array := _on_host(source)) is not None:
        return array
    if hasattr(source, "__dlpack__"):
        raise UnsupportedError("GPU buffers are offered only for CUDA; copy the array to the host")
    hint = "await it first" if inspect.isawaitable(source) else "use the lower-case method"
    raise ArgumentTypeError(
        f"a {type(source).__name__} is not a buffer; give an array or bytes, or {hint}",
        ErrorClass.BUFFER,
    )
