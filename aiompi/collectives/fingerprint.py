"""What ranks must agree on in a collective call, packed into the header, and the notices about it.

``detail`` holds the call's kind (6 bits), operation (5), algorithm (4), root (20), whether the rank
has refused a tag (1), and the number (27). If the operation is a plain Python function, the bits
that the root does not need hold a hash of its code.

``count`` holds its length in bytes (44 bits), and above that a hash: of the counts that all ranks
give, or else of the shape of a broadcast array, which need not agree.
"""

import dis
import re
import sys
from _blake2 import blake2b  # `hashlib` would load OpenSSL into every rank
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

import msgpack

from aiompi.core.business_card import MALFORMED
from aiompi.datatypes.elements import OBJECT, UNTYPED, element_name, element_width, is_mixed
from aiompi.errors import ErrorClass, MismatchError, MPIError, PeerLeftError, ProcFailedError
from aiompi.ops.op import NAMES

KIND_MASK = 63
OP_SHIFT, ALGORITHM_SHIFT, ROOT_SHIFT, NUMBER_SHIFT = 6, 11, 15, 36
REFUSED_A_TAG = 1 << 35
NUMBER_MASK = (1 << 27) - 1
SHAPE_SHIFT = 44
COUNT_MASK = (1 << SHAPE_SHIFT) - 1
SHAPE_MASK = (1 << 19) - 1
NO_ROOT = (1 << 20) - 1
NO_OP = 31
FUNCTION_OPS = range(16, NO_OP)
"""The operation's code for a plain function: one for each Python, since their bytecodes differ."""
CAUSE_LIMIT = 800
"""A notice must fit the smallest frame."""

KINDS = [
    *("a call that has not started", "Barrier", "Bcast", "Reduce", "Allreduce", "Scan", "Exscan"),
    *("Gather", "Scatter", "Allgather", "Alltoall", "Reduce_scatter_block", "Reduce_scatter"),
    *("Gatherv", "Scatterv", "Allgatherv", "Alltoallv", "Alltoallw"),
    *("Neighbor_allgather", "Neighbor_allgatherv"),
    *("Neighbor_alltoall", "Neighbor_alltoallv", "Neighbor_alltoallw"),
    *("bcast", "reduce", "allreduce", "scan", "exscan", "gather", "scatter", "allgather"),
    *("alltoall", "neighbor_allgather", "neighbor_alltoall"),
    *("a Win constructor", "Win.Free"),
    *("Dup", "Split", "Split_type", "Create", "Create_group", "Create_intercomm", "Merge"),
    *("Create_cart", "Sub", "Create_graph", "Create_dist_graph", "Create_dist_graph_adjacent"),
    *("Spawn", "Spawn_multiple", "Accept", "Connect", "Disconnect"),
]
KIND = {name: index for index, name in enumerate(KINDS)}
ROOTED_REDUCTIONS = KIND["Reduce"], KIND["reduce"]
PADDING = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "NOT_TAKEN"}
SAME_AS = {"LOAD_METHOD": "LOAD_ATTR"}
"""``np.add(a, b)`` compiles to either, as its module or notebook cell imports ``np`` or not."""


def _behaviour(value: Any) -> Any:
    """A constant without what may differ between equal functions: names, lines, a set's order."""
    if isinstance(value, CodeType):
        return list(_steps(value))
    return sorted(map(ascii, value)) if isinstance(value, frozenset) else value


def _steps(code: CodeType) -> Iterator[tuple[str, Any]]:
    """The instructions, without what depends on line breaks or on the module's imports."""
    steps: list[tuple[str, Any]] = []
    places = {}
    for each in dis.get_instructions(code):
        places[each.offset] = len(steps)
        name = SAME_AS.get(each.opname, each.opname).replace("_BORROW", "")
        if each.opcode in dis.hasjrel:
            steps.append((name, each))
        elif each.opcode in dis.haslocal and isinstance(each.argval, tuple):
            # Two instructions in one, if they are on one line.
            steps += zip(re.findall(r"[A-Z]+_FAST", name), divmod(each.arg or 0, 16), strict=True)
        elif name not in PADDING:
            steps.append((name, _operand(code, each)))
    for name, operand in steps:
        yield name, places[operand.argval] if isinstance(operand, dis.Instruction) else operand


def _operand(code: CodeType, instruction: dis.Instruction) -> Any:
    if instruction.arg is not None and instruction.opcode in dis.hasconst:
        return _behaviour(code.co_consts[instruction.arg])  # a docstring shifts its place
    return instruction.argval if instruction.opcode in dis.hasname else instruction.arg


def hash_code(code: CodeType) -> int:
    """A hash of what a function does, of the width of the root's field."""
    text = ascii(_behaviour(code)).encode()
    return int.from_bytes(blake2b(text, digest_size=4).digest()) & NO_ROOT


def _root_bits(detail: int, size: int) -> int:
    return (1 << size.bit_length()) - 1 if detail & KIND_MASK in ROOTED_REDUCTIONS else 0


def function_bits(code: CodeType) -> tuple[CodeType, int]:
    """``code``, and what it changes in a ``detail`` that has no root."""
    op = FUNCTION_OPS[sys.version_info.minor % len(FUNCTION_OPS)]
    return code, op << OP_SHIFT | hash_code(code) << ROOT_SHIFT


def without_function(detail: int, size: int) -> int:
    """Undo `CallIdentity.add_function`, if it was applied."""
    if detail >> OP_SHIFT & NO_OP not in FUNCTION_OPS:
        return detail
    bits = _root_bits(detail, size)
    root = detail >> ROOT_SHIFT & bits if bits else NO_ROOT
    return detail & ~(NO_OP << OP_SHIFT | NO_ROOT << ROOT_SHIFT) | root << ROOT_SHIFT


def agree_but_for_function(one: int, other: int, size: int) -> bool:
    """Whether two details differ only in that their operations can't be compared."""
    comparable = (one ^ other) >> OP_SHIFT & NO_OP == 0
    return not comparable and without_function(one, size) == without_function(other, size)


class Fingerprint:
    """One rank's call, among ``size`` ranks."""

    def __init__(self, detail: int, element: int, count: int, size: int) -> None:
        self.detail, self.element, self.count = without_function(detail, size), element, count

    def describe(self) -> str:
        """The call that it stands for."""
        op, root = self.detail >> OP_SHIFT & NO_OP, self.detail >> ROOT_SHIFT & NO_ROOT
        name, nbytes, arguments = KINDS[self.detail & KIND_MASK], self.count & COUNT_MASK, []
        pair_by_pair = name.endswith(("v", "w")) or name.startswith("Neighbor")
        if nbytes or not (pair_by_pair or self.element in (OBJECT, UNTYPED)):
            arguments.append(amount(nbytes, self.element))
        if op != NO_OP:
            arguments.append(f"op={NAMES[op].removeprefix('MPI_')}")
        if root != NO_ROOT:
            arguments.append(f"root={root}")
        return f"{name}({', '.join(arguments)})"


def amount(nbytes: int, element: int) -> str:
    """A length in the words of its element type."""
    width = element_width(element)
    if width and nbytes % width == 0:
        return f"{nbytes // width} x {element_name(element)}"
    return f"{nbytes} bytes" + (f" of {element_name(element)}" if is_mixed(element) else "")


def mismatch(where: str, calls: dict[int, Fingerprint]) -> MismatchError:
    """The error for two ranks' different calls."""
    both = ", but ".join(
        f"rank {rank} called {call.describe()}" for rank, call in sorted(calls.items())
    )
    one, other = calls.values()
    if one.describe() == other.describe():
        both = both.replace(", but ", ", and ")
        if one.count != other.count:
            both += ", but with different counts for the ranks"
        elif one.detail != other.detail:
            both += ", but by different algorithms; is AIOMPI_ALGORITHMS the same everywhere?"
        else:
            both += ", but with functions whose code differs; give every rank the same function"
    return MismatchError(f"{where}: {both}", ErrorClass.NOT_SAME)


def refusals_mismatch(rank: int, other: int) -> MismatchError:
    """The error for two ranks, of which ``rank`` has refused more calls for their tags."""
    return MismatchError(
        f"rank {rank} has had more calls refused for a bad tag than rank {other}, so the "
        "collective calls on this communicator no longer pair up",
        ErrorClass.NOT_SAME,
    )


class BlockSignature(NamedTuple):
    """What two ranks must agree on about a block."""

    size: int
    element: int


def pair_mismatch(name: str, source: int, sent: Any, rank: int, expected: Any) -> MismatchError:
    """The error for a block that is not what ``rank`` expects. Both have a size and an element."""
    return MismatchError(
        f"rank {source} called {name} to send {amount(sent.size, sent.element)} to rank {rank}, "
        f"but rank {rank} called {name} to receive {amount(expected.size, expected.element)} "
        f"from rank {source}",
        ErrorClass.NOT_SAME,
    )


CAUSES: list[type[MPIError]] = [ProcFailedError, PeerLeftError, MismatchError, MPIError]


def pack_cause(error: BaseException) -> bytes:
    """The payload of the notice that tells other ranks of ``error``."""
    kind = next(
        (index for index, cause in enumerate(CAUSES) if isinstance(error, cause)), len(CAUSES) - 1
    )
    text = str(error) if isinstance(error, MPIError) else f"{type(error).__name__}: {error}"
    code = error.error_code if isinstance(error, MPIError) else ErrorClass.OTHER
    ranks = error.ranks[:16] if isinstance(error, ProcFailedError) else []
    packed: bytes = msgpack.packb(
        [kind, int(code), ranks, text.encode(errors="replace")[:CAUSE_LIMIT]]
    )
    return packed


def unpack_cause(call: str, payload: bytes) -> MPIError:
    """The error that a notice gives to ``call`` on this rank."""
    try:
        fields: Any = msgpack.unpackb(payload)
        kind, code, ranks, text = fields
        error: MPIError = CAUSES[kind](f"{call} failed: {str(text, errors='replace')}")
        error.error_code = int(code)
        if isinstance(error, ProcFailedError):
            error.ranks = list(map(int, ranks))
    except MALFORMED:
        return MPIError(f"{call} failed on another rank, whose notice is malformed")
    return error
