"""`AccumulateOp`: what an accumulate does to a window's elements, and its code on the wire.

A code is the operation's number, plus 32 times the index of a predefined type in `OPERANDS`.
"""

from functools import cache
from typing import Any

from aiompi.datatypes.base import DatatypeBase
from aiompi.datatypes.buffers import Buffer, NoncontiguousBuffer
from aiompi.datatypes.named import NAMED
from aiompi.datatypes.typemap import BOOLEAN, C_INTEGER, LOGICAL, OTHER_INTEGER, RAW
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass, MPIError
from aiompi.leaf.memory import Span
from aiompi.ops.op import NAMES, NO_OP, PREDEFINED, REPLACE, Op
from aiompi.ops.reducer import OpBase, Reducer

SWAP_CODE = 31
COMPARABLE = (C_INTEGER, OTHER_INTEGER, BOOLEAN, LOGICAL, RAW)
OPERANDS = [datatype for datatype in NAMED.values() if datatype]
OPERAND_INDEX = {datatype._map().operand: index for index, datatype in enumerate(OPERANDS)}
KNOWN: list["AccumulateOp | None"] = []
"""The pairs that have passed the checks, by the operation's number and the kind of element."""


class AccumulateOp:
    """One operation on one element type. A transport knows them as ``name`` and ``element``."""

    def __init__(self, code: int, name: str, datatype: DatatypeBase, reducer: Any) -> None:
        self.code = code
        self.name = name
        self.element = datatype._dtype.name
        self.reducer: Reducer | None = reducer
        self.compares = code & 31 == SWAP_CODE
        self.writes = name != "NO_OP"
        self.unit = datatype._size if reducer is not None or self.compares else 1
        self.fitting_dtypes: set[Any] = set()

    def has_wrong_type(self, dtype: Any) -> bool:
        """Whether it would misinterpret memory that holds ``dtype``."""
        if self.reducer is None or dtype in self.fitting_dtypes:
            return False
        if PREDEFINED[NAMES[self.code & 31]]._misreads(dtype, OPERANDS[self.code >> 5]):
            return True
        if dtype.isbuiltin == 1:  # there are few of these
            self.fitting_dtypes.add(dtype)
        return False

    def operand_size(self, nbytes: int) -> int:
        """The length of the operand. For a comparison it is the new value, then the expected."""
        return 2 * nbytes if self.compares else nbytes if self.writes else 0

    def apply(
        self,
        memory: Span,
        offset: int,
        operand: Span,
        operand_at: int,
        result: Buffer | None,
        result_at: int,
        nbytes: int,
    ) -> bool:
        """Update ``memory``, under the accumulate lock. Return whether it was written.

        ``result`` gets the old values. It and ``memory`` may be noncontiguous.
        """
        if isinstance(memory, NoncontiguousBuffer):
            scattered: NoncontiguousBuffer = memory
            packed = scattered.piece(offset, nbytes)
            written = self.apply(packed, 0, operand, operand_at, result, result_at, nbytes)
            if written:
                scattered.write(offset, packed, 0, nbytes)
            return written
        if result is not None and self.writes and result.overlaps(operand):
            operand, operand_at = Span(operand.read(operand_at, self.operand_size(nbytes))), 0
        if result is not None:
            result.write(result_at, memory, offset, nbytes)
        if self.reducer is not None:
            self.reducer.apply(memory, offset, memory, offset, operand, operand_at, nbytes)
            return True
        if not self.writes or (
            self.compares
            and memory.read(offset, nbytes) != operand.read(operand_at + nbytes, nbytes)
        ):
            return False
        memory.write(offset, operand, operand_at, nbytes)
        return True


@cache
def decode_accumulate(code: int) -> AccumulateOp:
    """Return the operation that ``code`` stands for, or raise `MPIError`."""
    number, index = code & 31, code >> 5
    if not (0 <= index < len(OPERANDS) and (0 < number < len(NAMES) or number == SWAP_CODE)):
        raise MPIError(f"{code} is the code of no operation", ErrorClass.OP)
    datatype = OPERANDS[index]
    if number == SWAP_CODE:
        _check_comparable(datatype)
        return AccumulateOp(code, "COMPARE_AND_SWAP", datatype, None)
    op, name = PREDEFINED[NAMES[number]], NAMES[number].removeprefix("MPI_")
    reducer = None if op is REPLACE or op is NO_OP else op._reducer(datatype)
    return AccumulateOp(code, name, datatype, reducer)


def find_accumulate(op: Any, datatype: DatatypeBase) -> AccumulateOp:
    """Return ``op`` for the elements of ``datatype``, or raise an argument error."""
    if not isinstance(op, OpBase):
        return _check_accumulate(op, datatype)
    checked: OpBase = op
    key = datatype._operand << 5 | checked._code
    update = KNOWN[key] if key < len(KNOWN) else None
    return _remember(key, _check_accumulate(op, datatype)) if update is None else update


def _remember(key: int, update: AccumulateOp) -> AccumulateOp:
    if key >> 5:  # 0 stands for any empty type
        KNOWN.extend([None] * (key + 1 - len(KNOWN)))
        KNOWN[key] = update
    return update


def _check_accumulate(op: Any, datatype: Any) -> AccumulateOp:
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
    key = datatype._operand << 5 | SWAP_CODE
    update = KNOWN[key] if key < len(KNOWN) else None
    if update is not None:
        return update
    _check_comparable(datatype)
    return _remember(
        key, decode_accumulate(SWAP_CODE | OPERAND_INDEX[datatype._map().operand] << 5)
    )


def _check_comparable(datatype: DatatypeBase) -> None:
    if datatype._map().operand.group not in COMPARABLE:
        raise ArgumentTypeError(
            f"only integers, booleans and bytes can be compared and swapped, not "
            f"{datatype._label()}; view the array as integers",
            ErrorClass.TYPE,
        )
