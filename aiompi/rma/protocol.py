"""The requests that an origin sends a target, and `parse`, which trusts nothing in them.

A request is one message of the window's context. Its envelope holds all but the data:

======  =====================================================================================
tag     kind (4 bits), operation (5), operand type (8), `LAID` (1), `ANSWER` (1), serial (44)
detail  a byte offset: into the window, or with `LAID` into the packed bytes of the last LAYOUT
count   the bytes to read or update; for LAYOUT, its number of items; for LOCK, 1 if exclusive
======  =====================================================================================

A reply has the request's serial. One whose ``count`` is not 0 refuses: that is the error class,
``detail`` is a rank that is gone or -1, and the payload says why. The refusal of a request that
asked for no answer is kept for the next FLUSH or UNLOCK.

A rank that depends on another without asking it anything, on the direct path or in a wait for its
POST or COMPLETE, sends one WATCH. It gets a FREED if that rank frees the window on its own, with
a rank that is dead, or -1, as its ``detail``.

A window that the ranks give up one by one, without a `Free`, is released over a binary tree. A
FREED with the ``count`` `UNUSED_BELOW` goes up once a whole subtree has given it up, and one with
`UNUSED_BY_ALL` comes down from the root. The tree skips the ranks that have left or died, and a
rank whose parent goes tells its new one.
"""

from typing import NamedTuple

from aiompi.datatypes.dataloop_encoding import LONGEST
from aiompi.errors import ErrorClass, MPIError
from aiompi.rma.updates import COMPARE, UPDATE_LIMIT, Update, decode_update

REPLY, PUT, GET, UPDATE, FETCH, LAYOUT, FLUSH, LOCK, UNLOCK, POKE, POST, COMPLETE, REACH = range(13)
WATCH, FREED = 13, 14
UNUSED_BELOW, UNUSED_BY_ALL = 1, 2
KIND_MASK = 15
CODE_SHIFT, CODE_MASK = 4, (1 << 13) - 1
LAID, ANSWER = 1 << 17, 1 << 18
SERIAL_SHIFT = 19
NEVER = KIND_MASK
"""The tag of a posting that only a rank's end can finish."""
LARGEST = 1 << 62
ALWAYS_ANSWERED = (GET, FETCH, FLUSH, LOCK, UNLOCK, REACH)


class Order(NamedTuple):
    """A request that is well formed. Whether it lies inside the window is not yet known."""

    kind: int
    offset: int
    length: int
    laid: bool
    update: Update | None


def reply_tag(tag: int) -> int:
    """The tag of the reply to a request."""
    return tag >> SERIAL_SHIFT << SERIAL_SHIFT


def parse(tag: int, detail: int, count: int, size: int) -> Order:
    """The request in an envelope whose payload has ``size`` bytes, or an `MPIError`."""
    kind, code, laid = tag & KIND_MASK, tag >> CODE_SHIFT & CODE_MASK, bool(tag & LAID)
    _require(tag >= 0 and PUT <= kind <= FREED, f"no known kind in its tag {tag}")
    _require(abs(detail) < LARGEST and 0 <= count < LARGEST, f"offset {detail} and count {count}")
    _require(bool(tag & ANSWER) or kind not in ALWAYS_ANSWERED, "no room for its answer")
    _require(kind <= FETCH or not laid, "a layout, but moves no data")
    update, expected = None, count if kind == PUT else 0
    if kind in (UPDATE, FETCH):
        update = decode_update(code)
        whole = count % update.unit == 0 and count <= UPDATE_LIMIT
        _require(whole, f"{count} bytes to update, in elements of {update.unit}")
        _require(update.action != COMPARE or count == update.unit, f"{count} bytes to compare")
        expected = update.operand_size(count)
    elif kind == LAYOUT:
        expected = min(max(size, 0), LONGEST)
    _require(update is not None or code == 0, "an operation, but updates nothing")
    _require(size == expected, f"{size} bytes of data, where {expected} belong")
    return Order(kind, detail, count, laid, update)


def _require(condition: bool, has: str) -> None:
    if not condition:
        raise MPIError(f"the request is malformed: it has {has}", ErrorClass.INTERN)
