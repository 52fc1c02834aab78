"""`Update`: what an accumulate does to the elements of a window, and its code on the wire.

A code is the operation's number, plus 32 times the place of a predefined type in `OPERANDS`.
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
PLACES = {datatype._map().operand: place for place, datatype in enumerate(OPERANDS)}


class Update:
    """One operation on one type of element. ``name`` and ``element`` are a transport's words."""

    def __init__(
        self, action: int, code: int, name: str, datatype: DatatypeBase, reducer: Any
    ) -> None:
        self.action = action
        self.code = code
        self.name = name
        self.element = datatype._dtype.name
        self.unit = datatype._size if action in (COMBINE, COMPARE) else 1
        self.reducer: Reducer = reducer

    def misreads(self, dtype: Any) -> bool:
        """Whether it would make junk of memory that holds ``dtype``."""
        if self.action != COMBINE:
            return False
        return PREDEFINED[NAMES[self.code & 31]]._misreads(dtype, OPERANDS[self.code >> 5])

    def operand_size(self, nbytes: int) -> int:
        """The length of the operand. For a comparison it is the new value, then the expected."""
        return 0 if self.action == READ else 2 * nbytes if self.action == COMPARE else nbytes

    def apply(
        self, memory: Span, offset: int, operand: Span, result: Span | None, nbytes: int
    ) -> None:
        """Update flat memory, whose guard the caller has. ``result`` gets the old values."""
        if result is not None:
            result.write(0, memory, offset, nbytes)
        if self.action == COMBINE:
            self.reducer.apply(memory, offset, memory, offset, operand, 0, nbytes)
        elif self.action == OVERWRITE or (
            self.action == COMPARE and memory.read(offset, nbytes) == operand.read(nbytes, nbytes)
        ):
            memory.write(offset, operand, 0, nbytes)


@cache
def decode_update(code: int) -> Update:
    """The update that a code stands for, or an `MPIError`."""
    number, place = code & 31, code >> 5
    if not (0 <= place < len(OPERANDS) and (0 < number < len(NAMES) or number == SWAP_CODE)):
        raise MPIError(f"{code} is the code of no operation", ErrorClass.OP)
    datatype = OPERANDS[place]
    if number == SWAP_CODE:
        _check_comparable(datatype)
        return Update(COMPARE, code, "COMPARE_AND_SWAP", datatype, None)
    op, name = PREDEFINED[NAMES[number]], NAMES[number].removeprefix("MPI_")
    if op is REPLACE or op is NO_OP:
        return Update(OVERWRITE if op is REPLACE else READ, code, name, datatype, None)
    return Update(COMBINE, code, name, datatype, op._reducer(datatype))


def find_update(op: Any, datatype: DatatypeBase) -> Update:
    """What ``op`` does to the elements of ``datatype``, or an argument error."""
    if not isinstance(op, Op):
        raise ArgumentTypeError(f"op is {op!r}; give one such as SUM or REPLACE", ErrorClass.OP)
    op._check()
    if not op.is_predefined:
        raise ArgumentValueError(
            f"{op._name} came from Op.Create; a window takes only predefined operations",
            ErrorClass.OP,
        )
    place = PLACES.get(datatype._map().operand)
    if op != REPLACE and op != NO_OP:
        op._reducer(datatype)  # so that the error names the caller's type
        if place is None and datatype._size:
            raise ArgumentTypeError(
                f"{op._name} on a window needs elements of one predefined type, which "
                f"{datatype._label()} does not have",
                ErrorClass.TYPE,
            )
        if not datatype._size:
            op = NO_OP
    return decode_update(op._code | (place or 0) << 5)


def find_swap(datatype: DatatypeBase) -> Update:
    """The comparison and swap of one element, or an argument error."""
    _check_comparable(datatype)
    return decode_update(SWAP_CODE | PLACES[datatype._map().operand] << 5)


def _check_comparable(datatype: DatatypeBase) -> None:
    if datatype._map().operand.group not in COMPARABLE:
        raise ArgumentTypeError(
            f"only integers, booleans and bytes can be compared and swapped, not "
            f"{datatype._label()}; view the array as integers",
            ErrorClass.TYPE,
        )
