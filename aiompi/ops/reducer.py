"""`Reducer`: one operation on one type of element, applied to runs of bytes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from aiompi.datatypes.buffers import NoncontiguousBuffer, piece_of
from aiompi.leaf.memory import Span, find_kernel

SMALL_REDUCTION = 4096
"""Up to this many bytes the leaf's plain loop beats the cost of calling numpy."""
Combiner = Callable[..., object]
"""Takes two arrays and ``out=``, which may be either of them, as a ufunc does."""


class Reducer:
    """``combiner`` does whatever the leaf has no kernel for. Runs are whole ``unit``s."""

    def __init__(self, combiner: Combiner, dtype: np.dtype[Any], unit: int = 0) -> None:
        self.combiner = combiner
        self.dtype = dtype
        self.unit = unit or dtype.itemsize
        name = combiner.__name__ if isinstance(combiner, np.ufunc) else ""
        self.kernel = find_kernel(name, dtype.kind, dtype.itemsize)

    def apply(
        self, out: Span, at: int, left: Span, left_at: int, right: Span, right_at: int, nbytes: int
    ) -> None:
        """Store ``left`` combined with ``right`` into ``out``, which may be either of them."""
        if nbytes <= SMALL_REDUCTION and out.combine(
            at, left, left_at, right, right_at, nbytes, self.kernel
        ):
            return
        with np.errstate(all="ignore"):
            self.combiner(
                np.frombuffer(left.view(left_at, nbytes), self.dtype),
                np.frombuffer(right.view(right_at, nbytes), self.dtype),
                out=np.frombuffer(out.view(at, nbytes), self.dtype),
            )

    def apply_scattered(
        self, out: Span, at: int, left: Span, left_at: int, right: Span, right_at: int, nbytes: int
    ) -> None:
        """As `apply`, where any of the three may be a scattered buffer."""
        first, second = piece_of(left, left_at, nbytes), piece_of(right, right_at, nbytes)
        if isinstance(out, NoncontiguousBuffer):
            result = Span.__new__(Span)
            result.allocate(nbytes)
            self.apply(result, 0, first, 0, second, 0, nbytes)
            out.write(at, result, 0, nbytes)
        else:
            self.apply(out, at, first, 0, second, 0, nbytes)


def is_array(value: Any) -> bool:
    """Whether ``value`` is compared element by element, as numpy's and torch's arrays are."""
    return type(value) is not float and type(value) is not int and getattr(value, "ndim", 0) > 0


def _by_element(name: str, x: Any, y: Any) -> Any:
    if type(x) is type(y) and hasattr(type(x), name):  # a torch tensor's own method
        return getattr(x, name)(y)
    return getattr(np, name)(x, y)


def larger(x: Any, y: Any) -> Any:
    """``MAX`` of two objects."""
    if is_array(x) or is_array(y):
        return _by_element("maximum", x, y)
    return y if y > x else x


def smaller(x: Any, y: Any) -> Any:
    """``MIN`` of two objects."""
    if is_array(x) or is_array(y):
        return _by_element("minimum", x, y)
    return y if y < x else x


class OpBase:
    """The part of an `Op` that every reduction reads. It has no operation yet."""

    def __init__(self) -> None:
        self._code = 0
        self._on_objects: Callable[[Any, Any], Any] | None = None
        self._function: Callable[..., Any] | None = None
        """What was given to `Op.Create`."""
        self._commutative = True
        self._reducers: dict[str, Reducer] = {}
        """By the name of a predefined type."""
        self._last_type: Any = None
        self._last_reducer: Reducer | None = None

    def _reducer(self, datatype: Any) -> Reducer:
        """How to combine the packed items of ``datatype``, or an argument error."""
        return self._reducers[datatype._name]

    def _check_label(self, array: Any, datatype: Any) -> None:
        """Refuse to combine the numbers of ``array`` as ``datatype``, if that is meaningless."""

    def _reducer_again(self, datatype: Any) -> Reducer | None:
        """What `_reducer` has given before, if the type is predefined."""
        if datatype is not self._last_type:
            reducer = self._reducers.get(datatype._name)
            if reducer is None:
                return None
            self._last_type, self._last_reducer = datatype, reducer
        return self._last_reducer
