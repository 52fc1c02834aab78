"""What the ranks of a window share: the format of requests, and the layout of the control words.

A request is one message on the window's context. Its envelope holds everything but the data:

======  ==========================================================================================
tag     kind (5 bits), operation (5), type (8), `HAS_LAYOUT` (1), `WANTS_REPLY` (1), serial (43)
detail  a byte offset: into the window, or with `HAS_LAYOUT` into the last LAYOUT's packed bytes
count   the bytes to read or update; for LAYOUT, its number of items; for LOCK, 1 if exclusive;
        for POST and COMPLETE, 1 if the sender has counted it in the control words already
======  ==========================================================================================

The payload of a BATCH is several requests. Each is four words (tag, detail, count and the length of
its data), and then its data, padded to whole words.

A reply has the request's serial. If its ``count`` is not 0 it is an error reply: ``count`` is the
error class, ``detail`` is a rank that is gone or -1, and the payload is the message. If a request
that wants no reply fails, the next FLUSH or UNLOCK gets its error.

A rank may depend on another without sending it requests, while it waits for a lock in shared
memory or for a POST or COMPLETE. It then sends one WATCH, which a LOCK also implies. If the other
rank frees the window alone, it sends FREED, whose ``detail`` is a dead rank or -1.

A window that every rank drops without `Free` is released over a binary tree. A FREED with the
``count`` `UNUSED_BELOW` goes up once a whole subtree has dropped it, and one with `UNUSED_BY_ALL`
comes down from the root. The tree skips ranks that have left or died. A rank whose parent goes
reports to its new parent.

Each rank of a window has *control words*, which the ranks on its host can map:

==============  ==================================================================================
0               the accumulate lock, on a cache line of its own
`OPEN`          the window's context id, until the owner frees the window
`OPEN_ADDRESS`  the address of `OPEN` in the owner's process
`REGIONS`       the start and the end of each region for cross-process copies; see exposed.py
`TICKETS`       the last ticket of the passive-target lock; see locks.py
`SLOTS`         four arrays with a word for each rank: lock slots, flags of copies in progress, and
                the counts of POST and of COMPLETE notices
==============  ==================================================================================

In a constructor, each rank gives the others a *row* of words:

======================  ==========================================================================
`CALL`                  the flavor and the hints; see constructors.py
`SIZE`, `UNIT`          the bytes of its memory, and its ``disp_unit``
`PROCESS` to `OFFSET`   the `FileAddress` of its control words and their offset in it; or zeros
`DTYPE`                 the code of its array's dtype, as text that is padded with zeros
======================  ==========================================================================
"""

from functools import cache

REPLY, PUT, GET, ACCUMULATE, GET_ACCUMULATE, LAYOUT, FLUSH, LOCK, UNLOCK = range(9)
WAKE, POST, COMPLETE, GET_KEY, WATCH, FREED, BATCH = range(9, 16)
UNUSED_BELOW, UNUSED_BY_ALL = 1, 2
KIND_MASK = 31
CODE_SHIFT, CODE_MASK = 5, (1 << 13) - 1
HAS_LAYOUT, WANTS_REPLY = 1 << 18, 1 << 19
SERIAL_SHIFT = 20
NEVER = KIND_MASK
"""The tag of a receive that matches nothing, and so ends only if its source dies or leaves."""
LARGEST = 1 << 62
RECORD_SIZE = 32
"""The bytes in front of a request's data in a BATCH."""
BATCH_LIMIT = 64 << 10
UPDATE_LIMIT = 16 << 20
"""The most bytes that one request may update."""

OPEN, OPEN_ADDRESS, REGIONS, REGION_COUNT = 16, 17, 24, 64
TICKETS = REGIONS + 2 * REGION_COUNT
SLOTS = TICKETS + 1
COPYING, POSTS, COMPLETES = 1, 2, 3
NOTICE_UNIT, WAKE_ME = 2, 1
"""A count of notices is in these units. Its low bit asks for a message with the next one."""

CALL, SIZE, UNIT, PROCESS, DESCRIPTOR, FILE_ID, FILE_SIZE, OFFSET, DTYPE = range(0, 72, 8)
DTYPE_LENGTH = 24
ROW = DTYPE + DTYPE_LENGTH
"""The offsets of a row's words, and its length."""


@cache
def array_start(array: int, ranks: int) -> int:
    """The index of the first word of one of the last three arrays. Each begins a cache line."""
    return TICKETS + array * (ranks // 8 + 1) * 8


@cache
def control_size(ranks: int) -> int:
    """The bytes of control words for one rank of a window."""
    return 8 * array_start(COMPLETES + 1, ranks)
