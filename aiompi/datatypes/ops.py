"""Reduction operations, on Python objects and on the elements of buffers."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from aiompi.datatypes.datatype import Datatype
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass
from aiompi.leaf.memory import Span, find_kernel

SMALL_REDUCTION = 4096
"""Up to this many bytes the leaf's plain loop beats the cost of calling numpy."""
NAMES = ["a function"]
"""Each operation's name by its code, which is what ranks compare. 0 is any user's function."""


class Op:
    """A reduction operation. ``op(x, y)`` applies it to two Python objects."""

    def __init__(
        self,
        name: str = "MPI_OP_NULL",
        on_objects: Callable[[Any, Any], Any] | None = None,
        ufunc: np.ufunc | None = None,
        kinds: str = "",
    ) -> None:
        self._name = name
        self._on_objects = on_objects
        self._ufunc = ufunc
        self._kinds = kinds
        self._reducers: dict[int, Reducer] = {}
        self._code = NAMES.index(name) if name in NAMES else 0

    def __repr__(self) -> str:
        return f"<aiompi.Op {self._name}>"

    def __bool__(self) -> bool:
        return self._on_objects is not None

    def __call__(self, x: Any, y: Any) -> Any:
        if self._on_objects is None:
            raise ArgumentValueError("OP_NULL is no operation; give one such as SUM", ErrorClass.OP)
        return self._on_objects(x, y)

    def Is_commutative(self) -> bool:
        """Whether the order of the operands makes no difference."""
        return True

    def _reducer(self, datatype: Datatype) -> "Reducer":
        reducer = self._reducers.get(datatype._element)
        if reducer is None:
            if self._ufunc is None or datatype._dtype.kind not in self._kinds:
                raise ArgumentTypeError(
                    f"{self._name} is not defined for {datatype.name}", ErrorClass.OP
                )
            reducer = self._reducers[datatype._element] = Reducer(self._ufunc, datatype._dtype)
        return reducer


class Reducer:
    """One operation on one type of element."""

    def __init__(self, ufunc: np.ufunc, dtype: np.dtype[Any]) -> None:
        self.ufunc = ufunc
        self.dtype = dtype
        self.kernel = find_kernel(ufunc.__name__, dtype.kind, dtype.itemsize)

    def apply(
        self, out: Span, at: int, left: Span, left_at: int, right: Span, right_at: int, nbytes: int
    ) -> None:
        """Store ``left`` combined with ``right`` into ``out``, which may be either of them."""
        if nbytes <= SMALL_REDUCTION and out.combine(
            at, left, left_at, right, right_at, nbytes, self.kernel
        ):
            return
        with np.errstate(all="ignore"):
            self.ufunc(
                np.frombuffer(left.view(left_at, nbytes), self.dtype),
                np.frombuffer(right.view(right_at, nbytes), self.dtype),
                out=np.frombuffer(out.view(at, nbytes), self.dtype),
            )


def _predefined(
    name: str, on_objects: Callable[[Any, Any], Any], ufunc: np.ufunc, kinds: str
) -> Op:
    NAMES.append(f"MPI_{name}")
    return Op(NAMES[-1], on_objects, ufunc, kinds)


OP_NULL = Op()
SUM = _predefined("SUM", operator.add, np.add, "iufc")
PROD = _predefined("PROD", operator.mul, np.multiply, "iufc")
MAX = _predefined("MAX", max, np.maximum, "iuf")
MIN = _predefined("MIN", min, np.minimum, "iuf")
LAND = _predefined("LAND", lambda x, y: bool(x) and bool(y), np.logical_and, "biu")
LOR = _predefined("LOR", lambda x, y: bool(x) or bool(y), np.logical_or, "biu")
LXOR = _predefined("LXOR", lambda x, y: bool(x) != bool(y), np.logical_xor, "biu")
BAND = _predefined("BAND", operator.and_, np.bitwise_and, "biu")
BOR = _predefined("BOR", operator.or_, np.bitwise_or, "biu")
BXOR = _predefined("BXOR", operator.xor, np.bitwise_xor, "biu")
