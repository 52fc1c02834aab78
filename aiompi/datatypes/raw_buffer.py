"""`buffer`: mpi4py's class for a run of bytes that has an address."""

import ctypes
import operator
from pickle import PickleBuffer
from typing import Any, NoReturn, Self

import numpy as np

from aiompi._util.arguments import at_least
from aiompi.datatypes.specs import view_as_array
from aiompi.errors import ArgumentValueError, ErrorClass
from aiompi.leaf.exporter import Exporter


class buffer(Exporter):
    """The bytes of a contiguous object, without a copy. As a message they match any element type.

    An index gives a byte as an int, and a slice gives a `buffer`. Assign bytes to a slice, or an
    int to fill it, as in ``buf[:] = 0``. ``memory`` is another name for this class.

    Args:
        buf: Any object with the buffer protocol. Without one, the buffer is empty.
    """

    __module__ = "aiompi"
    _address: int | None = None
    """None until it is asked for."""
    _obj: Any = None

    def __init__(self, buf: Any = None) -> None:
        self.release()
        if buf is not None:
            is_tensor = hasattr(buf, "__dlpack__") or hasattr(buf, "__cuda_array_interface__")
            exporter: Any = view_as_array(buf)[0] if is_tensor else buf
            self._view, self._address, self._obj = PickleBuffer(exporter).raw(), None, buf

    @classmethod
    def _over(cls, view: memoryview, address: int | None, obj: Any, readonly: bool) -> Self:
        made = cls.__new__(cls)
        made._view, made._address, made._obj = view.toreadonly() if readonly else view, address, obj
        return made

    @classmethod
    def allocate(cls, nbytes: int, clear: bool = False) -> Self:
        """Return ``nbytes`` of new memory. It is set to zero, whatever ``clear`` is."""
        count = at_least(0, nbytes, "allocate: nbytes", ErrorClass.SIZE)
        return cls(np.zeros(count, np.uint8))

    @classmethod
    def frombuffer(cls, obj: Any, readonly: bool = False) -> Self:
        """Return the bytes of ``obj``, which must be writable unless ``readonly`` is true.

        Raises:
            BufferError: ``obj`` is not contiguous, or not writable.
        """
        made = cls(obj)
        if made.readonly and not readonly:
            raise BufferError(f"this {type(obj).__name__} is not writable; give readonly=True")
        return made.toreadonly() if readonly else made

    @classmethod
    def fromaddress(cls, address: int, nbytes: int, readonly: bool = False) -> Self:
        """Return the ``nbytes`` at ``address``, which can't be written if ``readonly`` is true.

        Nothing checks that the memory exists, or keeps it alive.
        """
        start = at_least(0, address, "fromaddress: address", ErrorClass.BUFFER)
        count = at_least(0, nbytes, "fromaddress: nbytes", ErrorClass.SIZE)
        if count and not start:
            raise ArgumentValueError("fromaddress: address is 0", ErrorClass.BUFFER)
        memory = (ctypes.c_char * count).from_address(start) if count else bytearray()
        return cls._over(PickleBuffer(memory).raw(), start, None, readonly)

    @property
    def address(self) -> int:
        """The address of the first byte."""
        if self._address is None:
            self._address = len(self) and np.frombuffer(self._view, np.uint8).ctypes.data
        return self._address

    @property
    def obj(self) -> Any:
        """The object that owns the memory, or None."""
        return self._obj

    @property
    def nbytes(self) -> int:
        """The number of bytes."""
        return self._view.nbytes

    @property
    def readonly(self) -> bool:
        """Whether the bytes can't be written."""
        return self._view.readonly

    @property
    def format(self) -> str:
        """``"B"``, the format of a byte."""
        return "B"

    @property
    def itemsize(self) -> int:
        """1, the size of a byte."""
        return 1

    def cast(self, format: str, shape: Any = ...) -> memoryview:
        """Return a `memoryview` with items of another ``format``, and a ``shape`` if given."""
        view: Any = self._view
        result: memoryview = view.cast(format) if shape is ... else view.cast(format, shape)
        return result

    def tobytes(self, order: str | None = None) -> bytes:
        """Return a copy of the bytes. ``order`` has no effect."""
        return self._view.tobytes()

    def toreadonly(self) -> Self:
        """Return a buffer over the same bytes that can't be written."""
        return self._over(self._view, self._address, self._obj, True)

    def release(self) -> None:
        """Become empty. Slices and views that were made of it stay valid."""
        self._view, self._address, self._obj = memoryview(bytearray()), 0, None

    def __len__(self) -> int:
        return len(self._view)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return self._view[operator.index(index)]
        start, stop, step = index.indices(len(self))
        if step != 1:
            raise IndexError("a slice of a buffer can't have a step")
        return self._over(self._view[start:stop], self.address + start, self._obj, False)

    def __setitem__(self, index: Any, value: Any) -> None:
        if self.readonly:
            raise TypeError("the buffer is read-only")
        is_byte = isinstance(value, int | np.integer)
        if is_byte and not 0 <= value <= 255:
            raise OverflowError(f"{value} is no byte; give 0 to 255")
        if not isinstance(index, slice):
            self._view[operator.index(index)] = value
        elif is_byte:
            np.frombuffer(self[index]._view, np.uint8).fill(value)
        else:
            self[index]._view[:] = (
                value._view if isinstance(value, buffer) else PickleBuffer(value).raw()
            )

    def __delitem__(self, index: Any) -> NoReturn:
        raise NotImplementedError("the bytes of a buffer can't be deleted")

    def __repr__(self) -> str:
        return f"<aiompi.buffer of {len(self)} bytes>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("cannot pickle a buffer; send its tobytes()")


memory = buffer
