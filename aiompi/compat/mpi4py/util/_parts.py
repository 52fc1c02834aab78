"""Sends a pickle and its out-of-band buffers, together called parts, without copying them.

A pickle without buffers is one message. Otherwise a header comes first, with the number of messages
that follow and a short pickle itself. Then each other part is a message with the same tag. A probe
tells a header by its length, a multiple of `BLOCK`, so a pickle of such a length gets a header too.

Locks keep other threads' messages out of that series. They are never held while a call waits for
the peer's program.
"""

import struct
import threading
import zlib
from collections.abc import Callable
from pickle import PickleBuffer, UnpicklingError
from typing import Any

import numpy as np

from .. import MPI

Parts = list[Any]
Matched = tuple[Parts, list[tuple[MPI.Message, int]]]
"""The part that was in the header, if any, and the message and the size of each other one."""
StartSend = Callable[[Any, int, int], MPI.Request]
BLOCK = 256
HEADER = struct.Struct("<QQI")
"""The number of messages, the length of the pickle, and the `_checksum` of those two."""
LARGE = 1 << 16
"""From this size, a message of its own costs less than copying a buffer into the pickle."""

_sending = threading.RLock()
_matching = threading.RLock()


def dump(pickle: MPI.Pickle, obj: Any, threshold: int) -> Parts:
    """As ``pickle.dumps_oob``, but buffers are left out from ``threshold`` bytes."""
    parts: Parts = [None]

    def keep_inside(buffer: PickleBuffer) -> bool:
        if (memory := buffer.raw()).nbytes < threshold:
            return True
        parts.append(memory)
        return False

    serializer: Any = pickle
    parts[0] = serializer._dumps(obj, 5, buffer_callback=keep_inside)
    return parts


def load(pickle: MPI.Pickle, parts: Parts) -> Any:
    """The object, which keeps using the buffers' memory."""
    return pickle.loads(parts[0]) if len(parts) == 1 else pickle.loads_oob(parts[0], parts[1:])


def allocate(size: int) -> Any:
    """Memory for a part. numpy does not clear it, and asks for huge pages."""
    return bytearray(size) if size < LARGE else np.empty(size, np.uint8)


def _checksum(count: int, length: int) -> int:
    return zlib.crc32(HEADER.pack(count, length, 0))


def send(start: StartSend, parts: Parts, dest: int, tag: int) -> list[MPI.Request]:
    """Start to send ``parts``. ``start`` is a communicator's ``Isend``, or that of another mode."""
    if len(parts) == 1 and len(parts[0]) % BLOCK:
        with _sending:
            return [start(parts[0], dest, tag)]
    inline, *rest = parts if len(parts) > 1 and len(parts[0]) < LARGE else (b"", *parts)
    header = HEADER.pack(len(rest), len(inline), _checksum(len(rest), len(inline))) + inline
    with _sending:
        return [start(each, dest, tag) for each in (header + bytes(-len(header) % BLOCK), *rest)]


def match(
    comm: MPI.Comm, source: int, tag: int, status: MPI.Status, blocking: bool = True
) -> Matched | None:
    """Match the messages of the next object. Without ``blocking``, None if it has not come."""
    while True:
        with _matching:
            message = comm.Improbe(source, tag, status)
            if message is not None:
                size = status.Get_count()
                if size % BLOCK or not size:  # from PROC_NULL it is empty
                    return [], [(message, size)]
                message.Recv(header := bytearray(size))
                return _match_rest(comm, header, status)
        if not blocking:
            return None
        comm.Probe(source, tag)


def _match_rest(comm: MPI.Comm, header: bytearray, status: MPI.Status) -> Matched:
    count, length, checksum = HEADER.unpack_from(header)
    source, tag = status.source, status.tag
    if checksum != _checksum(count, length):
        raise UnpicklingError(
            f"rank {source} sent a message with tag {tag} that is not from a pkl5 communicator; "
            "both sides must use one"
        )
    rest = [(comm.Mprobe(source, tag, status), status.Get_count()) for _ in range(count)]
    return [header[HEADER.size : HEADER.size + length]] if length else [], rest


def receive(comm: MPI.Comm, source: int, tag: int, status: MPI.Status) -> Parts:
    """The parts of the next object."""
    parts, rest = match(comm, source, tag, status) or ([], [])
    for message, size in rest:
        parts.append(part := allocate(size))
        message.Recv(part)
    return parts
