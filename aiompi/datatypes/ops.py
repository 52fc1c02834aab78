"""Reduction operations, on Python objects and on the elements of buffers."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from aiompi.datatypes.buffers import Buffer
from aiompi.datatypes.datatype import Datatype
from aiompi.datatypes.elements import Array, is_pair
from aiompi.datatypes.layout import FORTRAN, STRIDED, SWAPPED
from aiompi.datatypes.reducers import Combiner, Reducer
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass
from aiompi.leaf.memory import Span

NAMES = ["a user's operation"]
"""Each operation's name by its code, which is what ranks compare."""
PAIRS = "pairs"
UserFunction = Callable[[Any, Any, Datatype | None], Any]


class Op:
    """A reduction operation. ``op(x, y)`` applies it to two Python objects.

    ``Op()`` equals ``OP_NULL``, and ``Op(op)`` is another handle on ``op``.
    """

    def __init__(self, op: "Op | None" = None) -> None:
        self._name = "MPI_OP_NULL"
        self._code = 0
        self._on_objects: Callable[[Any, Any], Any] | None = None
        self._combiner: Combiner | None = None
        self._kinds = ""
        self._function: UserFunction | None = None
        self._commutative = True
        self._reducers: dict[str, Reducer] = {}
        if op is not None:
            if not isinstance(op, Op):
                raise ArgumentTypeError(f"{op!r} is not an Op; use Op.Create", ErrorClass.OP)
            vars(self).update(vars(op))

    @classmethod
    def Create(cls, function: UserFunction, commute: bool = False) -> "Op":
        """An operation that calls ``function(inbuf, inoutbuf, datatype)``, and is associative.

        For buffers, ``function`` gets two memoryviews of some whole elements, and stores ``inbuf``
        combined with ``inoutbuf`` into the second. For objects it gets two of them and None, and
        returns the result. It must not communicate. Unless ``commute``, ranks are folded in order.
        """
        if not callable(function):
            raise ArgumentTypeError(f"Op.Create: {function!r} is not callable", ErrorClass.OP)
        op = cls()
        op._name = getattr(function, "__name__", repr(function))
        op._on_objects = lambda x, y: function(x, y, None)
        op._function, op._commutative = function, bool(commute)
        return op

    def Free(self) -> None:
        """Make this handle ``OP_NULL``. Calls that have started go on."""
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

    def __reduce__(self) -> tuple[Any, ...]:
        if self._function is None:
            return _find_predefined, (self._name,)
        return type(self).Create, (self._function, self._commutative)

    def _check(self) -> Callable[[Any, Any], Any]:
        if self._on_objects is None:
            raise ArgumentValueError("OP_NULL is no operation; give one such as SUM", ErrorClass.OP)
        return self._on_objects

    def __call__(self, x: Any, y: Any) -> Any:
        return self._check()(x, y)

    def Is_commutative(self) -> bool:
        """Whether the order of the operands makes no difference."""
        self._check()
        return self._commutative

    @property
    def is_commutative(self) -> bool:
        """As `Is_commutative`."""
        return self.Is_commutative()

    @property
    def is_predefined(self) -> bool:
        """Whether it did not come from `Create`."""
        return self._function is None

    def Reduce_local(self, inbuf: Any, inoutbuf: Any) -> None:
        """Store ``inbuf`` combined with ``inoutbuf`` into ``inoutbuf``, element by element."""
        self._check()
        source, target = Buffer(), Buffer()
        source.parse(inbuf, False)
        target.parse(inoutbuf, True)
        if source.size != target.size or source.element != target.element:
            raise ArgumentValueError(
                f"Reduce_local: inbuf has {source.size} bytes of {source.datatype.name}, but "
                f"inoutbuf {target.size} bytes of {target.datatype.name}",
                ErrorClass.COUNT if source.element == target.element else ErrorClass.TYPE,
            )
        reducer = self._reducer(target.datatype)
        by_index = source.shape == target.shape != 0
        unusual = STRIDED | SWAPPED | (FORTRAN if by_index else 0)
        left, right = (
            _native(each.array, by_index) if each.layout & unusual else None
            for each in (source, target)
        )
        first = source if left is None else Span(left.ravel("K").view(np.uint8))
        second = target if right is None else Span(right.ravel("K").view(np.uint8))
        reducer.apply(second, 0, first, 0, second, 0, target.size)
        if right is not None:
            target.array[...] = right

    def _reducer(self, datatype: Datatype) -> Reducer:
        """How to combine elements of ``datatype``, or an argument error."""
        dtype, combiner = datatype._dtype, self._combiner
        if self._function is not None:
            combiner = partial(_call_user, self._function, datatype)
        elif combiner is None:
            raise ArgumentTypeError(f"{self._name} is no reduction of buffers", ErrorClass.OP)
        elif not (is_pair(dtype) if self._kinds == PAIRS else dtype.kind in self._kinds):
            hint = "; give pairs such as DOUBLE_INT" if self._kinds == PAIRS else ""
            raise ArgumentTypeError(
                f"{self._name} is not defined for {datatype.name}{hint}", ErrorClass.OP
            )
        elif combiner is np.multiply and dtype.kind == "c":
            combiner = _multiply_apart
        reducer = self._reducers[datatype._name] = Reducer(combiner, dtype)
        return reducer


def _native(array: Array, by_index: bool) -> Array:
    order: Any = "F" if array.flags.f_contiguous and not by_index else "C"
    return array.astype(array.dtype.newbyteorder("="), order)


def _call_user(
    function: UserFunction,
    datatype: Datatype,
    left: Array,
    right: Array,
    out: Array,
) -> None:
    total = right if np.shares_memory(right, out) else right.copy()
    function(left.view(np.uint8).data, total.view(np.uint8).data, datatype)
    if total is not right:
        out[...] = total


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
    return (u, i) if better(u, v) else (v, j) if better(v, u) else (u, j if j < i else i)


def _find_predefined(name: str) -> Op:
    return PREDEFINED[name]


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
SUM = _predefine("SUM", operator.add, np.add, "iufc")
PROD = _predefine("PROD", operator.mul, np.multiply, "iufc")
MAX = _predefine("MAX", max, np.maximum, "iuf")
MIN = _predefine("MIN", min, np.minimum, "iuf")
LAND = _predefine("LAND", lambda x, y: bool(x) and bool(y), np.logical_and, "biu")
LOR = _predefine("LOR", lambda x, y: bool(x) or bool(y), np.logical_or, "biu")
LXOR = _predefine("LXOR", lambda x, y: bool(x) != bool(y), np.logical_xor, "biu")
BAND = _predefine("BAND", operator.and_, np.bitwise_and, "biu")
BOR = _predefine("BOR", operator.or_, np.bitwise_or, "biu")
BXOR = _predefine("BXOR", operator.xor, np.bitwise_xor, "biu")
MAXLOC = _predefine(
    "MAXLOC", partial(_locate_object, operator.gt), partial(_locate, np.greater), PAIRS
)
MINLOC = _predefine(
    "MINLOC", partial(_locate_object, operator.lt), partial(_locate, np.less), PAIRS
)
REPLACE = _predefine("REPLACE", lambda x, y: y, None, "")
NO_OP = _predefine("NO_OP", lambda x, y: x, None, "")
