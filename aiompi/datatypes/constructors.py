"""Checks the arguments of each constructor, and makes its type map."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from aiompi._util.arguments import integer, integers
from aiompi._util.pickles import restore  # noqa: F401  # pickles of 0.1.0 name it here
from aiompi.datatypes import base
from aiompi.datatypes.base import (
    COMBINER_NAMED,
    COMBINERS,
    DISTRIBUTE_BLOCK,
    DISTRIBUTE_CYCLIC,
    DISTRIBUTE_DFLT_DARG,
    DISTRIBUTE_NONE,
    NULL,
    ORDER_C,
    ORDER_FORTRAN,
    DatatypeBase,
    DatatypeDefinition,
)
from aiompi.datatypes.dtypes import datatype_of
from aiompi.datatypes.elements import BFLOAT16
from aiompi.datatypes.indexed import has_many_blocks, indexed_map
from aiompi.datatypes.named import NAMED
from aiompi.datatypes.typemap import C_INTEGER, FLOATING, OTHER_INTEGER, TypeMap, paired, struct_of
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass, MPIError

UNDEFINED = -32766
LISTS = {"blocklengths", "displacements", "sizes", "subsizes", "starts", "gsizes", "distribs"}
LISTS |= {"dargs", "psizes"}
COUNTS = {"count", "blocklength", "blocklengths", "sizes", "subsizes", "starts", "gsizes"}
TYPECLASSES = {
    base.TYPECLASS_REAL: "REAL",
    base.TYPECLASS_INTEGER: "INTEGER",
    base.TYPECLASS_COMPLEX: "COMPLEX",
    base.TYPECLASS_LOGICAL: "LOGICAL",
}
SELECTED: dict[str, DatatypeDefinition] = {}
"""The unnamed predefined types, so that equal requests give equal handles."""


def construct(combiner: int, given: Any, arguments: dict[str, Any]) -> DatatypeDefinition:
    """The definition that a constructor makes from the types ``given``, or an argument error."""
    try:
        inputs = _definitions(given)
        arguments = {name: _argument(name, value) for name, value in arguments.items()}
        if combiner in SELECTORS:
            return _select(combiner, inputs, arguments)
        maps = [each.typemap for each in inputs]
        old = maps if combiner == base.COMBINER_STRUCT else maps[0]
        made = DatatypeDefinition(
            TYPEMAP_BUILDERS[combiner](old, **arguments), combiner, inputs, arguments
        )
    except MPIError as error:
        error.args = (f"Create_{COMBINERS[combiner].name.lower()}: {error}",)
        raise
    if combiner == base.COMBINER_DUP:
        made.committed, made.dtype = inputs[0].committed, inputs[0].dtype
    return made


def _definitions(given: Any) -> list[DatatypeDefinition]:
    listed: list[Any] = list(given) if hasattr(given, "__iter__") else [None]
    if not all(isinstance(each, DatatypeBase) for each in listed):
        raise ArgumentTypeError(f"{given!r:.80} is not a sequence of datatypes", ErrorClass.TYPE)
    return [each._known() for each in listed]


def _argument(name: str, value: Any) -> Any:
    if name not in LISTS:
        value = lowest = integer(value, f"the {name}")
    else:
        value = integers(value, f"the {name}")
        lowest = min(value, default=0)
    if lowest < 0 and name in COUNTS:
        raise ArgumentValueError(f"{name} has {lowest}; give 0 or more", ErrorClass.COUNT)
    return value


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ArgumentValueError(message, ErrorClass.ARG)


def _same_lengths(**lists: list[Any]) -> None:
    lengths = " and ".join(f"{len(each)} {name}" for name, each in lists.items())
    _require(len(set(map(len, lists.values()))) == 1, f"there are {lengths}; give as many of each")


def _contiguous(old: TypeMap, count: int) -> TypeMap:
    return old.repeated(count, old.extent)


def _hvector(old: TypeMap, count: int, blocklength: int, stride: int) -> TypeMap:
    return _contiguous(old, blocklength).repeated(count, stride)


def _vector(old: TypeMap, count: int, blocklength: int, stride: int) -> TypeMap:
    return _hvector(old, count, blocklength, stride * old.extent)


def _hindexed(old: TypeMap, blocklengths: list[int], displacements: list[int]) -> TypeMap:
    _same_lengths(blocklengths=blocklengths, displacements=displacements)
    if has_many_blocks(old, blocklengths):
        return indexed_map(old, blocklengths, displacements)
    blocks = {length: _contiguous(old, length) for length in set(blocklengths)}
    return struct_of(list(zip(displacements, map(blocks.__getitem__, blocklengths), strict=True)))


def _indexed(old: TypeMap, blocklengths: list[int], displacements: list[int]) -> TypeMap:
    extent = old.extent
    return _hindexed(old, blocklengths, [each * extent for each in displacements])


def _hindexed_block(old: TypeMap, blocklength: int, displacements: list[int]) -> TypeMap:
    return _hindexed(old, [blocklength] * len(displacements), displacements)


def _indexed_block(old: TypeMap, blocklength: int, displacements: list[int]) -> TypeMap:
    return _indexed(old, [blocklength] * len(displacements), displacements)


def _struct(olds: list[TypeMap], blocklengths: list[int], displacements: list[int]) -> TypeMap:
    _same_lengths(blocklengths=blocklengths, displacements=displacements, datatypes=olds)
    # As in MPICH: a field without data still has its place, and only a mix of types is padded.
    fields = [old if old.dataloop.size else old.resized(old.lb, old.extent) for old in olds]
    blocks = map(_contiguous, fields, blocklengths)
    made = struct_of(list(zip(displacements, blocks, strict=True)))
    return made if all(old is olds[0] for old in olds) else made.padded()


def _fastest_first(dimensions: int, order: int) -> range:
    _require(dimensions > 0, "there are no dimensions; give at least one")
    _require(order in (ORDER_C, ORDER_FORTRAN), f"order={order}; give ORDER_C or ORDER_F")
    return range(dimensions)[:: -1 if order == ORDER_C else 1]


def _cyclic_blocks(
    old: TypeMap, size: int, start: int, block: int, period: int, stop: int
) -> TypeMap:
    """In a row of ``size`` items, one block in each ``period`` from ``start`` up to ``stop``."""
    whole, rest = divmod(max(0, stop - start), period)
    if rest >= block:
        whole, rest = whole + 1, 0
    blocks = [
        (start * old.extent, _vector(old, whole, block, period)),
        ((start + whole * period) * old.extent, _contiguous(old, rest)),
    ]
    return struct_of(blocks).resized(0, size * old.extent)


def _subarray(
    old: TypeMap, sizes: list[int], subsizes: list[int], starts: list[int], order: int
) -> TypeMap:
    _same_lengths(sizes=sizes, subsizes=subsizes, starts=starts)
    for axis in _fastest_first(len(sizes), order):
        size, length, start = sizes[axis], subsizes[axis], starts[axis]
        _require(
            start + length <= size,
            f"in dimension {axis}, {length} items from {start} on reach outside the {size}",
        )
        old = _cyclic_blocks(old, size, start, length, max(1, length), start + length)
    return old


def _darray(
    old: TypeMap,
    size: int,
    rank: int,
    gsizes: list[int],
    distribs: list[int],
    dargs: list[int],
    psizes: list[int],
    order: int,
) -> TypeMap:
    _same_lengths(gsizes=gsizes, distribs=distribs, dargs=dargs, psizes=psizes)
    _require(0 <= rank < size, f"rank {rank} is not one of {size}")
    _require(
        math.prod(psizes) == size and min(psizes, default=1) > 0,
        f"a grid of {psizes} does not have {size} ranks",
    )
    for axis in _fastest_first(len(gsizes), order):
        ranks, length = psizes[axis], gsizes[axis]
        block = _block_length(axis, distribs[axis], dargs[axis], length, ranks)
        coordinate = rank // math.prod(psizes[axis + 1 :]) % ranks
        old = _cyclic_blocks(old, length, coordinate * block, block, ranks * block, length)
    return old


def _block_length(axis: int, distribution: int, argument: int, length: int, ranks: int) -> int:
    where = f"in dimension {axis},"
    if distribution == DISTRIBUTE_NONE:
        _require(ranks == 1, f"{where} DISTRIBUTE_NONE needs 1 rank, not {ranks}")
        return max(1, length)
    _require(
        distribution in (DISTRIBUTE_BLOCK, DISTRIBUTE_CYCLIC),
        f"{where} {distribution} is not DISTRIBUTE_BLOCK, _CYCLIC or _NONE",
    )
    least = max(1, -(-length // ranks)) if distribution == DISTRIBUTE_BLOCK else 1
    if argument == DISTRIBUTE_DFLT_DARG:
        return least
    _require(argument >= least, f"{where} the block length is {argument}; give {least} or more")
    return argument


TYPEMAP_BUILDERS: dict[int, Callable[..., TypeMap]] = {
    base.COMBINER_DUP: lambda old: old,
    base.COMBINER_CONTIGUOUS: _contiguous,
    base.COMBINER_VECTOR: _vector,
    base.COMBINER_HVECTOR: _hvector,
    base.COMBINER_INDEXED: _indexed,
    base.COMBINER_HINDEXED: _hindexed,
    base.COMBINER_INDEXED_BLOCK: _indexed_block,
    base.COMBINER_HINDEXED_BLOCK: _hindexed_block,
    base.COMBINER_STRUCT: _struct,
    base.COMBINER_SUBARRAY: _subarray,
    base.COMBINER_DARRAY: _darray,
    base.COMBINER_RESIZED: TypeMap.resized,
}
SELECTORS = {
    base.COMBINER_F90_INTEGER: ["INTEGER1", "INTEGER2", "INTEGER4", "INTEGER8"],
    base.COMBINER_F90_REAL: ["REAL4", "REAL8", "LONG_DOUBLE"],
    base.COMBINER_F90_COMPLEX: ["COMPLEX8", "COMPLEX16", "C_LONG_DOUBLE_COMPLEX"],
    base.COMBINER_VALUE_INDEX: [
        *("SHORT_INT", "2INT", "LONG_INT", "FLOAT_INT", "DOUBLE_INT", "LONG_DOUBLE_INT")
    ],
}
"""The constructors that choose among predefined types, with their candidates."""


def _select(
    combiner: int, inputs: list[DatatypeDefinition], arguments: dict[str, Any]
) -> DatatypeDefinition:
    candidates = [NAMED[f"MPI_{name}"]._definition for name in SELECTORS[combiner]]
    dtype = None
    if combiner == base.COMBINER_VALUE_INDEX:
        value, index = (each.typemap for each in inputs)
        integers = (C_INTEGER, OTHER_INTEGER)
        ordered = value.operand.group in (*integers, FLOATING) and index.operand.group in integers
        if not (ordered and all(each.key for each in inputs)) or value.operand.dtype == BFLOAT16:
            return NULL
        typemap = paired(value, index)
        for each in candidates:
            if each.typemap.signature.parts == typemap.signature.parts != [] or (
                each.typemap.signature is typemap.signature
            ):
                return each
    else:
        _require(set(arguments.values()) != {UNDEFINED}, "give a precision or a range")
        fitting = [each for each in candidates if _holds(each.typemap.operand.dtype, **arguments)]
        _require(bool(fitting), f"no type of this platform has {arguments}")
        typemap, dtype = fitting[0].typemap, fitting[0].dtype
    details = [*(each.key for each in inputs), *map(str, arguments.values())]
    key = f"MPI_{COMBINERS[combiner].name}({', '.join(details)})"
    made = DatatypeDefinition(typemap, combiner, inputs, arguments).predefine(key, dtype)
    return SELECTED.setdefault(key, made)


def _holds(dtype: np.dtype[Any], r: int, p: int = 0) -> bool:
    if dtype.kind == "i":
        return r < len(str(np.iinfo(dtype).max))
    limits = np.finfo(dtype)
    return p <= limits.precision and r <= int(-np.log10(limits.smallest_normal))


def match_size(typeclass: Any, size: Any) -> DatatypeDefinition:
    """The sized Fortran type of a class."""
    kind = TYPECLASSES.get(integer(typeclass, "the typeclass"))
    _require(kind is not None, f"Match_size: {typeclass} is no TYPECLASS_ constant")
    name = f"MPI_{kind}{integer(size, 'the size')}"
    _require(name in NAMED, f"Match_size: there is no {kind} type of {size} bytes")
    return NAMED[name]._known()


def pickle_steps(definition: DatatypeDefinition) -> list[Any]:
    """The constructor calls that rebuild a type, as a flat list."""
    steps: list[Any] = []
    numbers: dict[DatatypeDefinition, int] = {}
    stack = [definition]
    while stack:
        top = stack[-1]
        missing = [each for each in top.inputs if each not in numbers]
        if missing:
            stack += missing
        elif stack.pop() not in numbers:
            numbers[top] = len(steps)
            inputs = [numbers[each] for each in top.inputs]
            how = top.arguments
            if top.combiner == COMBINER_NAMED:
                how = {"key": top.key, "dtype": top.dtype}
            steps.append((top.combiner, inputs, how, top.name, top.committed))
    return steps


def from_pickle_steps(steps: list[Any]) -> DatatypeDefinition:
    """The type that `pickle_steps` described."""
    made: list[DatatypeBase] = []
    for combiner, inputs, how, name, committed in steps:
        if combiner != COMBINER_NAMED:
            definition = construct(combiner, [made[number] for number in inputs], how)
            definition.name, definition.committed = name, committed
            made.append(DatatypeBase._on(definition))
        elif how["key"] in NAMED:
            made.append(NAMED[how["key"]])
        else:
            made.append(datatype_of(how["dtype"]))
    return made[-1]._definition
