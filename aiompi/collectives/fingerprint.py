"""What ranks must agree on in a collective call, packed into the header, and the notices about it.

``detail`` holds the call's kind (6 bits), operation (5), algorithm (4), root (20) and number (28).
``count`` holds its length in bytes (44 bits), and above that a part of the root's shape hash.
"""

from typing import Any

import msgpack

from aiompi.datatypes.elements import OBJECT, UNTYPED, element_name
from aiompi.datatypes.ops import NAMES
from aiompi.errors import ErrorClass, MismatchError, MPIError, PeerLeftError, ProcFailedError

NUMBER_SHIFT = 35
NUMBER_MASK = (1 << 28) - 1
SHAPE_SHIFT = 44
COUNT_MASK = (1 << SHAPE_SHIFT) - 1
SHAPE_MASK = (1 << 19) - 1
NO_ROOT = (1 << 20) - 1
NO_OP = 31
CAUSE_LIMIT = 800
"""A notice must fit the smallest frame."""

KINDS = ["a call that has not started", "Barrier", "Bcast", "Allreduce"]


def pack(kind: int, op: int, algorithm: int, root: int) -> int:
    """``detail``, without the number."""
    return kind | op << 6 | algorithm << 11 | (root & NO_ROOT) << 15


def describe(detail: int, element: int, count: int, show_algorithm: bool) -> str:
    """A fingerprint as the call that it stands for."""
    name, op, root = KINDS[detail & 63], detail >> 6 & 31, detail >> 15 & NO_ROOT
    arguments = []
    if element == OBJECT:
        name = name.lower()
    elif element != UNTYPED and count & COUNT_MASK:
        width = element & 0xFFFFFF
        arguments.append(f"{(count & COUNT_MASK) // width} x {element_name(element)}")
    elif name != "Barrier":
        arguments.append(
            f"{count & COUNT_MASK} bytes" if element == UNTYPED else element_name(element)
        )
    if op != NO_OP:
        arguments.append(f"op={NAMES[op].removeprefix('MPI_')}")
    if root != NO_ROOT:
        arguments.append(f"root={root}")
    if show_algorithm:
        arguments.append(f"algorithm {detail >> 11 & 15}")
    return f"{name}({', '.join(arguments)})"


def mismatch(where: str, calls: dict[int, tuple[int, int, int]]) -> MismatchError:
    """The error for two ranks' different calls, each given as (detail, element, count)."""
    same_words = len({describe(*call, False) for call in calls.values()}) == 1
    both = ", but ".join(
        f"rank {rank} called {describe(*call, same_words)}" for rank, call in sorted(calls.items())
    )
    hint = "; is AIOMPI_ALGORITHMS the same everywhere?" if same_words else ""
    return MismatchError(f"{where}: {both}{hint}", ErrorClass.NOT_SAME)


def pair_mismatch(call: str, rank: int, sent: Any, expected: Any) -> MismatchError:
    """The error for a message that is not the block that ``rank`` expects."""
    return MismatchError(
        f"{call}: rank {sent.source} sends {sent.size} bytes of {element_name(sent.element)}, but "
        f"rank {rank} expects {expected.size} bytes of {element_name(expected.element)} from it",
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
    fields: Any = msgpack.unpackb(payload)
    kind, code, ranks, text = fields
    error: MPIError = CAUSES[kind](f"{call} failed: {text.decode(errors='replace')}")
    error.error_code = code
    if isinstance(error, ProcFailedError):
        error.ranks = ranks
    return error
