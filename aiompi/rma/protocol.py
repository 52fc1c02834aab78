"""The format of the requests that an origin sends to a target, and `parse`, which validates it.

A request is one message on the window's context. Its envelope holds everything but the data:

======  ==========================================================================================
tag     kind (4 bits), operation (5), type (8), `HAS_LAYOUT` (1), `WANTS_REPLY` (1), serial (44)
detail  a byte offset: into the window, or with `HAS_LAYOUT` into the last LAYOUT's packed bytes
count   the bytes to read or update; for LAYOUT, its number of items; for LOCK, 1 if exclusive
======  ==========================================================================================

A reply has the request's serial. If its ``count`` is not 0 it is an error reply: ``count`` is the
error class, ``detail`` is a rank that is gone or -1, and the payload is the message. If a request
that wants no reply fails, the next FLUSH or UNLOCK gets its error.

A rank may depend on another without sending it requests: on the direct path, or while it waits for
a POST or COMPLETE. It then sends one WATCH. If the other rank frees the window alone, it sends
FREED, whose ``detail`` is a dead rank or -1.

A window that every rank drops without `Free` is released over a binary tree. A FREED with the
``count`` `UNUSED_BELOW` goes up once a whole subtree has dropped it, and one with `UNUSED_BY_ALL`
comes down from the root. The tree skips ranks that have left or died. A rank whose parent goes
reports to its new parent.
"""

from typing import NamedTuple

from aiompi.datatypes.dataloop_encoding import LONGEST
from aiompi.errors import ErrorClass, MPIError
from aiompi.rma.accumulate import COMPARE, UPDATE_LIMIT, AccumulateOp, decode_accumulate

(
    REPLY,
    PUT,
    GET,
    ACCUMULATE,
    GET_ACCUMULATE,
    LAYOUT,
    FLUSH,
    LOCK,
    UNLOCK,
    WAKE,
    POST,
    COMPLETE,
    GET_KEY,
) = range(13)
WATCH, FREED = 13, 14
UNUSED_BELOW, UNUSED_BY_ALL = 1, 2
KIND_MASK = 15
CODE_SHIFT, CODE_MASK = 4, (1 << 13) - 1
HAS_LAYOUT, WANTS_REPLY = 1 << 17, 1 << 18
SERIAL_SHIFT = 19
NEVER = KIND_MASK
"""The tag of a receive that matches nothing, and so ends only if its source dies or leaves."""
LARGEST = 1 << 62
ALWAYS_REPLIED = (GET, GET_ACCUMULATE, FLUSH, LOCK, UNLOCK, GET_KEY)


class RmaRequest(NamedTuple):
    """A well-formed request. Its range has not yet been checked against the window."""

    kind: int
    offset: int
    length: int
    has_layout: bool
    update: AccumulateOp | None


def reply_tag(tag: int) -> int:
    """The tag of the reply to a request."""
    return tag >> SERIAL_SHIFT << SERIAL_SHIFT


def parse(tag: int, detail: int, count: int, size: int) -> RmaRequest:
    """Decode an envelope whose payload has ``size`` bytes, or raise `MPIError`."""
    kind, code, has_layout = tag & KIND_MASK, tag >> CODE_SHIFT & CODE_MASK, bool(tag & HAS_LAYOUT)
    _require(tag >= 0 and PUT <= kind <= FREED, f"no known kind in its tag {tag}")
    _require(abs(detail) < LARGEST and 0 <= count < LARGEST, f"offset {detail} and count {count}")
    _require(bool(tag & WANTS_REPLY) or kind not in ALWAYS_REPLIED, "no WANTS_REPLY flag")
    _require(kind <= GET_ACCUMULATE or not has_layout, "a layout, but moves no data")
    update, expected = None, count if kind == PUT else 0
    if kind in (ACCUMULATE, GET_ACCUMULATE):
        update = decode_accumulate(code)
        whole = count % update.unit == 0 and count <= UPDATE_LIMIT
        _require(whole, f"{count} bytes to update, in elements of {update.unit}")
        _require(update.action != COMPARE or count == update.unit, f"{count} bytes to compare")
        expected = update.operand_size(count)
    elif kind == LAYOUT:
        expected = min(max(size, 0), LONGEST)
    _require(update is not None or code == 0, "an operation, but updates nothing")
    _require(size == expected, f"{size} bytes of data, where {expected} belong")
    return RmaRequest(kind, detail, count, has_layout, update)


def _require(condition: bool, has: str) -> None:
    if not condition:
        raise MPIError(f"the request is malformed: it has {has}", ErrorClass.INTERN)
