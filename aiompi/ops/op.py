"""Reduction operations, on Python objects and on the elements of buffers."""

import operator
from collections.abc import Callable
from functools import cache, partial
from inspect import iscoroutinefunction
from typing import Any

import numpy as np

from aiompi._util.handles import HandleMethods
from aiompi.datatypes.base import DatatypeBase
from aiompi.datatypes.datatype import Datatype
from aiompi.datatypes.elements import BFLOAT16, Array, is_bfloat
from aiompi.datatypes.named import HALF_COMPLEX, NAMED
from aiompi.datatypes.typemap import (
    BOOLEAN,
    C_INTEGER,
    COMPLEX,
    DATE,
    DURATION,
    FLOATING,
    LOGICAL,
    OTHER_INTEGER,
    PAIR,
    RAW,
)
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass
from aiompi.leaf import blocking
from aiompi.leaf.memory import Span, find_kernel
from aiompi.ops.reducer import Combiner, OpBase, Reducer, is_array, larger, smaller

NAMES = ["a user's operation"]
"""Each operation's name by its code, which is what ranks compare."""
INTEGERS = C_INTEGER + OTHER_INTEGER
ARITHMETIC = INTEGERS + FLOATING + COMPLEX
ORDERED = INTEGERS + FLOATING + DURATION + DATE
TRUTHS = C_INTEGER + BOOLEAN + LOGICAL
BITS = INTEGERS + BOOLEAN + RAW
NUMERIC = ARITHMETIC + DURATION, ARITHMETIC, ORDERED, PAIR
"""The types of the arithmetic and order operations, whose result depends on a type's meaning."""
UserFunction = Callable[[Any, Any, Datatype | None], Any]


class Op(OpBase, HandleMethods):
    """A reduction operation. `op(x, y)` applies it to two Python objects.

    The predefined operations, and the elements of buffers that each accepts:

    - `SUM`, `PROD`: integers, floats and complex numbers.
    - `MAX`, `MIN`: integers and floats.
    - `LAND`, `LOR`, `LXOR`, `BAND`, `BOR`, `BXOR`: integers and bools.
    - `MINLOC`, `MAXLOC`: pairs of a value and an index, such as `DOUBLE_INT`. A tie goes to the
      lowest index, and NaN wins.
    - `REPLACE`, `NO_OP`: any, but only in one-sided calls.

    On objects that are arrays, the order, logical and location operations work element by element.
    `Create` makes an operation from a function.

    Args:
        op: The operation to make another handle on. Without it, the result equals `OP_NULL`.
    """

    __module__ = "aiompi"

    def __init__(self, op: "Op | None" = None) -> None:
        OpBase.__init__(self)
        self._name = "MPI_OP_NULL"
        self._combiner: Combiner | None = None
        self._kinds = ""
        if op is not None:
            if not isinstance(op, Op):
                raise ArgumentTypeError(f"{op!r} is not an Op; use Op.Create", ErrorClass.OP)
            self._name, self._code, self._commutative = op._name, op._code, op._commutative
            self._on_objects, self._function = op._on_objects, op._function
            self._combiner, self._kinds, self._reducers = op._combiner, op._kinds, op._reducers

    @classmethod
    def Create(cls, function: UserFunction, commute: bool = False) -> "Op":
        """Make an operation from a function, which must be associative and must not communicate.

        Args:
            function: Called as `function(inbuf, inoutbuf, datatype)`. For buffers, it gets two
                memoryviews of some whole elements, and stores `inbuf` combined with `inoutbuf`
                into the second. For objects, it gets two objects and None, and returns the result.
            commute: Whether the operands may be swapped. If not, ranks are combined in rank order.

        Returns:
            The new operation.

        Raises:
            TypeError: `function` is not callable, or is an `async def`.
        """
        if not callable(function):
            raise ArgumentTypeError(f"Op.Create: {function!r} is not callable", ErrorClass.OP)
        if iscoroutinefunction(function):
            raise ArgumentTypeError(
                f"Op.Create: {function!r} is async; give a plain function, since nothing awaits it",
                ErrorClass.OP,
            )
        op = cls()
        op._name = getattr(function, "__name__", repr(function))
        op._on_objects = lambda x, y: function(x, y, None)
        op._function, op._commutative = function, bool(commute)
        return op

    def Free(self) -> None:
        """Make this handle equal to `OP_NULL`. Calls that have started are not affected.

        Raises:
            ValueError: The operation is null or predefined.
        """
        self._check()
        if self._code and self is PREDEFINED[self._name]:
            raise ArgumentValueError(
                f"{self._name} is predefined; it can't be freed", ErrorClass.OP
            )
        Op.__init__(self)

    def free(self) -> None:
        """As `Free`, but it does nothing to a null or predefined operation."""
        if not self.is_predefined:
            self.Free()

    def __repr__(self) -> str:
        return f"<aiompi.Op {self._name}>"

    def __bool__(self) -> bool:
        return self._on_objects is not None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op) and self._on_objects is other._on_objects

    def __hash__(self) -> int:
        return self._code

    def __reduce__(self) -> str | tuple[Any, ...]:
        if self._function is not None:
            return type(self).Create, (self._function, self._commutative)
        original = PREDEFINED[self._name]
        return self._name.removeprefix("MPI_") if self is original else (type(self), (original,))

    def _check(self) -> Callable[[Any, Any], Any]:
        if self._on_objects is None:
            raise ArgumentValueError("OP_NULL is no operation; give one such as SUM", ErrorClass.OP)
        return self._on_objects

    def __call__(self, x: Any, y: Any) -> Any:
        return self._check()(x, y)

    def Is_commutative(self) -> bool:
        """Return whether the order of the operands makes no difference.

        Raises:
            ValueError: The operation is null.
        """
        self._check()
        return self._commutative

    @property
    def is_commutative(self) -> bool:
        """The result of `Is_commutative`."""
        return self.Is_commutative()

    @property
    def is_predefined(self) -> bool:
        """True unless the operation came from `Create`."""
        return self._function is None

    def Reduce_local(self, inbuf: Any, inoutbuf: Any) -> None:
        """Combine two buffers element by element, on this rank alone.

        Args:
            inbuf: The left operands: a buffer spec; see `Comm`.
            inoutbuf: The right operands, which the results replace.

        Raises:
            ValueError: The buffers differ in element type or count, or the operation is null.
            TypeError: The operation is not defined for the element type.
        """
        self._check()
        _reduce_local()(self, inbuf, inoutbuf)

    def _misreads(self, dtype: np.dtype[Any], datatype: Any) -> bool:
        """Whether the result is meaningless if memory of ``dtype`` is read as ``datatype``."""
        if self._kinds not in NUMERIC or not datatype._size:
            return False
        label, group = datatype._map().operand
        return _is_mislabelled(dtype, label[0] if group == PAIR else label)

    def _check_label(self, array: Any, datatype: Any) -> None:
        if array.size and self._misreads(array.dtype, datatype):
            raise ArgumentTypeError(
                f"{self._name} would read an array of {array.dtype} as {datatype._label()}, which "
                "gives junk; give the array's own datatype, or none",
                ErrorClass.TYPE,
            )

    def _new_reducer(self, datatype: DatatypeBase) -> Reducer:
        (dtype, group), combiner = datatype._map().operand, self._combiner
        if self._function is not None:
            datatype._ready()
            datatype._private_copy = Datatype(datatype)
            return self._reducer(datatype)
        like_integer = dtype == "S1" or (group == OTHER_INTEGER and self._kinds == TRUTHS)
        if like_integer and blocking.in_call():  # MPICH allows more than the standard does
            return self._reducer(NAMED[f"MPI_INT{8 * dtype.itemsize}_T"])
        if combiner is None:
            raise ArgumentTypeError(f"{self._name} is no reduction of buffers", ErrorClass.OP)
        if not datatype._size:
            return Reducer(-1, combiner, dtype)
        if group not in self._kinds or _is_unordered(dtype, group):
            hint = "; give pairs such as DOUBLE_INT" if self._kinds == PAIR else ""
            raise ArgumentTypeError(
                f"{self._name} is not defined for {datatype._label()}{hint}", ErrorClass.OP
            )
        if group == PAIR:
            name = self._name.removeprefix("MPI_").lower()
            kernel = find_kernel(name, dtype[0].kind, dtype[0].itemsize, dtype[1])
            reducer = Reducer(kernel, combiner, dtype)
        else:
            reducer = _elementwise(combiner, dtype)
        self._reducers += [None] * (datatype._operand + 1 - len(self._reducers))
        self._reducers[datatype._operand] = reducer
        return reducer


@cache
def _reduce_local() -> Callable[[Op, Any, Any], None]:
    from aiompi.ops.local import reduce_local

    return reduce_local


def _elementwise(ufunc: Combiner, dtype: np.dtype[Any]) -> Reducer:
    kind = "c" if dtype == HALF_COMPLEX else "E" if dtype == BFLOAT16 else dtype.kind
    kernel, wide = find_kernel(ufunc.__name__, kind, dtype.itemsize), None
    if _number(dtype) in (("f", 2), ("E", 2)) and ufunc in (np.add, np.multiply):
        wide = _elementwise(ufunc, np.dtype("F" if kind == "c" else "f"))
    if dtype == BFLOAT16:
        return Reducer(kernel, partial(_on_bfloats, ufunc), dtype, wide, True)
    if dtype == HALF_COMPLEX:
        return Reducer(kernel, partial(_widened, ufunc), dtype, wide)
    if ufunc is np.multiply and kind == "c":
        return Reducer(kernel, _multiply_apart, dtype)
    return Reducer(kernel, ufunc, dtype, wide)


def _number(dtype: np.dtype[Any]) -> tuple[str, int]:
    """What a dtype is made of: floats ("f"), bfloats ("E") or integers ("i"), and their width."""
    if dtype.kind == "c" or dtype == HALF_COMPLEX:
        return "f", dtype.itemsize // 2
    return "E" if is_bfloat(dtype) else "f" if dtype.kind == "f" else "i", dtype.itemsize


def _is_mislabelled(dtype: np.dtype[Any], label: np.dtype[Any]) -> bool:
    """Bytes, strings and records may hold anything, and 16-bit integers may hold half floats."""
    if not (dtype.kind in "iufcmM" or is_bfloat(dtype)) or dtype.itemsize == 1:
        return False
    held, read = _number(dtype), _number(label)
    return held != read and (held, read[1]) != (("i", 2), 2)


def _is_unordered(dtype: np.dtype[Any], group: str) -> bool:
    return group == PAIR and dtype[0].kind == "c"


def _widened(combiner: Combiner, left: Array, right: Array, out: Array) -> None:
    wide: Any = combiner(*(each.view("e").astype("f").view("F") for each in (left, right)))
    out.view("e")[...] = wide.view("f")


def _on_bfloats(combiner: Combiner, left: Array, right: Array, out: Array) -> None:
    wide = combiner(*((each.view("u2").astype("u4") << 16).view("f") for each in (left, right)))
    Span(out.view("u2")).convert(0, Span(wide), 0, out.size, True, False)


def _multiply_apart(left: Array, right: Array, out: Array) -> None:
    # numpy rounds a complex product differently when `out` is an operand, as it is on some ranks.
    out[...] = left * right


def _locate(better: np.ufunc, left: Array, right: Array, out: Array) -> None:
    assert out.dtype.names is not None
    value, index = out.dtype.names
    tied = (right[value] == left[value]) & (right[index] < left[index])
    # As for MAX and MIN, NaN wins, so that the order of the operands makes no difference.
    left_nan, right_nan = left[value] != left[value], right[value] != right[value]
    nan_wins = right_nan & (~left_nan | (right[index] < left[index]))
    wins = better(right[value], left[value]) | tied | nan_wins
    for name in value, index:
        out[name] = np.where(wins, right[name], left[name])


def _locate_object(better: Callable[[Any, Any], Any], x: Any, y: Any) -> tuple[Any, Any]:
    (u, i), (v, j) = x, y
    if is_array(u) or is_array(v):
        wins = better(v, u) | (v == u) & (j < i) | (v != v) & ((u == u) | (j < i))
        return np.where(wins, v, u), np.where(wins, j, i)
    return (u, i) if better(u, v) else (v, j) if better(v, u) else (u, j if j < i else i)


def _logical(combine: Callable[[Any, Any], Any], x: Any, y: Any) -> Any:
    return combine(*(each != 0 if is_array(each) else bool(each) for each in (x, y)))


def _predefine(
    name: str, on_objects: Callable[[Any, Any], Any], combiner: Combiner | None, kinds: str
) -> Op:
    op = PREDEFINED[f"MPI_{name}"] = Op()
    op._name, op._code = f"MPI_{name}", len(NAMES)
    op._on_objects, op._combiner, op._kinds = on_objects, combiner, kinds
    op._commutative = combiner is not None
    NAMES.append(op._name)
    return op


OP_NULL = Op()
PREDEFINED = {OP_NULL._name: OP_NULL}
SUM = _predefine("SUM", operator.add, np.add, ARITHMETIC + DURATION)
PROD = _predefine("PROD", operator.mul, np.multiply, ARITHMETIC)
MAX = _predefine("MAX", larger, np.maximum, ORDERED)
MIN = _predefine("MIN", smaller, np.minimum, ORDERED)
LAND = _predefine("LAND", partial(_logical, operator.and_), np.logical_and, TRUTHS)
LOR = _predefine("LOR", partial(_logical, operator.or_), np.logical_or, TRUTHS)
LXOR = _predefine("LXOR", partial(_logical, operator.xor), np.logical_xor, TRUTHS)
BAND = _predefine("BAND", operator.and_, np.bitwise_and, BITS)
BOR = _predefine("BOR", operator.or_, np.bitwise_or, BITS)
BXOR = _predefine("BXOR", operator.xor, np.bitwise_xor, BITS)
MAXLOC = _predefine(
    "MAXLOC", partial(_locate_object, operator.gt), partial(_locate, np.greater), PAIR
)
MINLOC = _predefine("MINLOC", partial(_locate_object, operator.lt), partial(_locate, np.less), PAIR)
REPLACE = _predefine("REPLACE", lambda x, y: y, None, "")
NO_OP = _predefine("NO_OP", lambda x, y: x, None, "")
