"""`Reducer`: one operation on one type of element, applied to runs of bytes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from aiompi.datatypes.base import DatatypeBase
from aiompi.datatypes.buffers import NoncontiguousBuffer, items_of, layout_of, piece_of, place
from aiompi.leaf.lock import call_user_code
from aiompi.leaf.memory import Span

Combiner = Callable[..., object]
"""Takes two arrays and ``out=``, which may be either of them, as a ufunc does."""


class Reducer:
    """It combines runs of whole ``unit``s, with the leaf's ``kernel`` or a user's ``function``.

    Without a compiler, ``combiner`` does a kernel's work on arrays of ``dtype``. For sums and
    products of half-precision numbers, ``wide`` is the same operation on float32. To round only
    once, a collective uses `widen` on its input, then ``wide``, then `narrow` on its result.
    """

    function: Callable[..., Any] | None
    datatype: DatatypeBase

    def __init__(
        self,
        kernel: int,
        combiner: Combiner,
        dtype: np.dtype[Any],
        wide: "Reducer | None" = None,
        bfloat: bool = False,
    ) -> None:
        self.kernel = kernel
        self.combiner = combiner
        self.dtype = dtype
        self.unit = max(1, dtype.itemsize)
        self.wide = wide
        self.bfloat = bfloat
        self.function = None

    def apply(
        self, out: Span, at: int, left: Span, left_at: int, right: Span, right_at: int, nbytes: int
    ) -> None:
        """Store ``left`` combined with ``right`` into ``out``, which may be either of them."""
        if self.function is not None:
            total, first, second = Span.__new__(Span), Span.__new__(Span), Span.__new__(Span)
            total.narrow(out, at, nbytes)
            first.narrow(left, left_at, nbytes)
            second.narrow(right, right_at, nbytes)
            self._call_function(total, first, second)
        elif not out.combine(at, left, left_at, right, right_at, nbytes, self.kernel) and nbytes:
            with np.errstate(all="ignore"):
                self.combiner(
                    np.frombuffer(left.view(left_at, nbytes), self.dtype),
                    np.frombuffer(right.view(right_at, nbytes), self.dtype),
                    out=np.frombuffer(out.view(at, nbytes), self.dtype),
                )

    def apply_scattered(
        self, out: Span, at: int, left: Span, left_at: int, right: Span, right_at: int, nbytes: int
    ) -> None:
        """As `apply`, where any of the three may be noncontiguous."""
        if isinstance(left, NoncontiguousBuffer):
            left, left_at = piece_of(left, left_at, nbytes), 0
        if isinstance(right, NoncontiguousBuffer):
            right, right_at = piece_of(right, right_at, nbytes), 0
        if isinstance(out, NoncontiguousBuffer):
            result = Span.__new__(Span)
            result.allocate(nbytes)
            self.apply(result, 0, left, left_at, right, right_at, nbytes)
            out.write(at, result, 0, nbytes)
        else:
            self.apply(out, at, left, left_at, right, right_at, nbytes)

    def widen(self, out: Span, at: int, source: Span, source_at: int, nbytes: int) -> None:
        """Store ``nbytes`` of half-precision numbers as float32, which take twice as many."""
        out.convert(at, source, source_at, nbytes >> 1, self.bfloat, True)

    def narrow(self, out: Span, at: int, source: Span, source_at: int, nbytes: int) -> None:
        """Round float32 numbers to ``nbytes`` of half-precision numbers."""
        out.convert(at, source, source_at, nbytes >> 1, self.bfloat, False)

    def _call_function(self, out: Span, left: Span, right: Span) -> None:
        assert self.function is not None
        item_layout, nbytes = layout_of(self.datatype), out.nbytes
        if item_layout.dense:
            if left.overlaps(out):
                left.hold(bytearray(left.view(0, nbytes)))
            out.write(0, right, 0, nbytes)
            call_user_code(self.function, left.view(0, nbytes), out.view(0, nbytes), self.datatype)
        else:
            self._call_with_gaps(out, left, right)

    def _call_with_gaps(self, out: Span, left: Span, right: Span) -> None:
        """The function sees the items as they lie in memory, not packed."""
        assert self.function is not None
        item_layout, nbytes = layout_of(self.datatype), out.nbytes
        count = nbytes // self.unit
        dataloop = items_of(item_layout, count)
        origin = -min(0, dataloop.low)
        length = origin + max(dataloop.high, count * item_layout.extent)
        first, second = Span(bytearray(length)), Span(bytearray(length))
        place(first, origin, count, item_layout).write(0, left, 0, nbytes)
        total = place(second, origin, count, item_layout)
        total.write(0, right, 0, nbytes)
        call_user_code(self.function, first.view(0, length), second.view(0, length), self.datatype)
        total.read_into(0, out, 0, nbytes)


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
        self._reducers: list[Reducer | None] = []
        """By the number of a datatype's operand."""

    def _known_reducer(self, datatype: DatatypeBase) -> Reducer | None:
        """As `_reducer`, but None the first time for a type, and in place of an error."""
        if self._function is None:
            if datatype._operand >= len(self._reducers):
                return None
            return self._reducers[datatype._operand]
        copy = datatype._private_copy
        if copy is None or copy._item_layout is None:
            return None
        reducer = Reducer.__new__(Reducer)
        reducer.function, reducer.datatype, reducer.wide = self._function, copy, None
        reducer.unit = max(1, datatype._size)
        return reducer

    def _reducer(self, datatype: DatatypeBase) -> Reducer:
        """How to combine the packed items of ``datatype``, or an argument error."""
        reducer = self._known_reducer(datatype)
        if reducer is None:
            return self._new_reducer(datatype)
        return reducer

    def _new_reducer(self, datatype: DatatypeBase) -> Reducer:
        raise NotImplementedError

    def _check_label(self, array: Any, datatype: Any) -> None:
        """Refuse to combine the numbers of ``array`` as ``datatype``, if that is meaningless."""
