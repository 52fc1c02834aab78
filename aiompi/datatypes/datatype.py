"""`Datatype`, the handle for the type of a buffer's elements."""

from typing import Any

import numpy as np

from aiompi.datatypes.elements import UNTYPED, element_of, is_pair


class Datatype:
    """The type of a buffer's elements. ``Datatype()`` equals ``DATATYPE_NULL``."""

    def __init__(
        self, name: str = "MPI_DATATYPE_NULL", dtype: Any = None, typed: bool = True
    ) -> None:
        self._name = name
        self._dtype: np.dtype[Any] = np.dtype("V0" if dtype is None else dtype)
        self._size = self._dtype.itemsize
        self._element = element_of(self._dtype) if typed else UNTYPED

    def __repr__(self) -> str:
        return f"<aiompi.Datatype {self._name}>"

    def __bool__(self) -> bool:
        return self._size > 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Datatype) and self._name == other.name

    def __hash__(self) -> int:
        return hash(self._name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Datatype, (self._name, self._dtype, self._element != UNTYPED)

    def Get_name(self) -> str:
        """The name, such as ``MPI_DOUBLE``."""
        return self._name

    def Get_size(self) -> int:
        """The bytes of data in one element, without the padding of a pair."""
        dtype = self._dtype
        return dtype[0].itemsize + dtype[1].itemsize if is_pair(dtype) else self._size

    def Get_extent(self) -> tuple[int, int]:
        """The lower bound and the extent, in bytes."""
        return 0, self._size

    @property
    def name(self) -> str:
        """The name, such as ``MPI_DOUBLE``."""
        return self._name

    @property
    def size(self) -> int:
        """As `Get_size`."""
        return self.Get_size()

    @property
    def extent(self) -> int:
        """The bytes from one element to the next."""
        return self._size

    @property
    def typechar(self) -> str:
        """numpy's character code for the type."""
        return self._dtype.char

    @property
    def typestr(self) -> str:
        """numpy's kind and width for the type, such as ``f8``."""
        return f"{self._dtype.kind}{self._size}"
