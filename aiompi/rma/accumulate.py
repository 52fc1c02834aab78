"""`AccumulateOp`: what an accumulate does to a window's elements, and its code on the wire.

A code is the operation's number, plus 32 times the index of a predefined type in `OPERANDS`.
"""

from functools import cache
from typing import Any

from aiompi.datatypes.base import DatatypeBase
from aiompi.datatypes.named import NAMED
from aiompi.datatypes.typemap import BOOLEAN, C_INTEGER, LOGICAL, OTHER_INTEGER, RAW
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass, MPIError
from aiompi.leaf.memory import Span
from aiompi.ops.op import NAMES, NO_OP, PREDEFINED, REPLACE, Op
from aiompi.ops.reducer import Reducer

COMBINE, OVERWRITE, READ, COMPARE = 0, 1, 2, 3
SWAP_CODE = 31
UPDATE_LIMIT = 16 << 20
"""The most bytes that one request may update."""
COMPARABLE = (C_INTEGER, OTHER_INTEGER, BOOLEAN, LOGICAL, RAW)
OPERANDS = [datatype for datatype in NAMED.values() if datatype]
OPERAND_INDEX = {datatype._map().operand: index for index, datatype in enumerate(OPERANDS)}


class AccumulateOp:
    """One operation on one element type. A transport knows them as ``name`` and ``element``."""

    def __init__(
        self, action: int, code: int, name: str, datatype: DatatypeBase, reducer: Any
    ) -> None:
        self.action = action
        self.code = code
        self.name = name
        self.element = datatype._dtype.name
        self.unit = datatype._size if action in (COMBINE, COMPARE) else 1
        self.reducer: Reducer = reducer

    def has_wrong_type(self, dtype: Any) -> bool:
        """Whether it would misinterpret memory that holds ``dtype``."""
        if self.action != COMBINE:
            return False
        return PREDEFINED[NAMES[self.code & 31]]._misreads(dtype, OPERANDS[self.code >> 5])

    def operand_size(self, nbytes: int) -> int:
        """The length of the operand. For a comparison it is the new value, then the expected."""
        return 0 if self.action == READ else 2 * nbytes if self.action == COMPARE else nbytes

    def apply(
        self, memory: Span, offset: int, operand: Span, result: Span | None, nbytes: int
    ) -> None:
        """Update contiguous memory, under the accumulate lock. ``result`` gets the old values."""
        if result is not None:
            result.write(0, memory, offset, nbytes)
        if self.action == COMBINE:
            self.reducer.apply(memory, offset, memory, offset, operand, 0, nbytes)
        elif self.action == OVERWRITE or (
            self.action == COMPARE and memory.read(offset, nbytes) == operand.read(nbytes, nbytes)
        ):
            memory.write(offset, operand, 0, nbytes)


@cache
def decode_accumulate(code: int) -> AccumulateOp:
    """Return the operation that ``code`` stands for, or raise `MPIError`."""
    number, index = code & 31, code >> 5
    if not (0 <= index < len(OPERANDS) and (0 < number < len(NAMES) or number == SWAP_CODE)):
        raise MPIError(f"{code} is the code of no operation", ErrorClass.OP)
    datatype = OPERANDS[index]
    if number == SWAP_CODE:
        _check_comparable(datatype)
        return AccumulateOp(COMPARE, code, "COMPARE_AND_SWAP", datatype, None)
    op, name = PREDEFINED[NAMES[number]], NAMES[number].removeprefix("MPI_")
    if op is REPLACE or op is NO_OP:
        return AccumulateOp(OVERWRITE if op is REPLACE else READ, code, name, datatype, None)
    return AccumulateOp(COMBINE, code, name, datatype, op._reducer(datatype))


def find_accumulate(op: Any, datatype: DatatypeBase) -> AccumulateOp:
    """Return ``op`` for the elements of ``datatype``, or raise an argument error."""
    if not isinstance(op, Op):
        raise ArgumentTypeError(f"op is {op!r}; give one such as SUM or REPLACE", ErrorClass.OP)
    op._check()
    if not op.is_predefined:
        raise ArgumentValueError(
            f"{op._name} came from Op.Create; a window takes only predefined operations",
            ErrorClass.OP,
        )
    index = OPERAND_INDEX.get(datatype._map().operand)
    if op != REPLACE and op != NO_OP:
        op._reducer(datatype)  # so that the error names the caller's type
        if index is None and datatype._size:
            raise ArgumentTypeError(
                f"{op._name} on a window needs elements of one predefined type, which "
                f"{datatype._label()} does not have",
                ErrorClass.TYPE,
            )
        if not datatype._size:
            op = NO_OP
    return decode_accumulate(op._code | (index or 0) << 5)


def find_swap(datatype: DatatypeBase) -> AccumulateOp:
    """Return compare-and-swap for ``datatype``, or raise an argument error."""
    _check_comparable(datatype)
    return decode_accumulate(SWAP_CODE | OPERAND_INDEX[datatype._map().operand] << 5)


def _check_comparable(datatype: DatatypeBase) -> None:
    if datatype._map().operand.group not in COMPARABLE:
        raise ArgumentTypeError(
            f"only integers, booleans and bytes can be compared and swapped, not "
            f"{datatype._label()}; view the array as integers",
            ErrorClass.TYPE,
        )
