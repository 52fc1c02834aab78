"""Sends a pickle and its out-of-band buffers, together called parts, without copying them.

A pickle without buffers is one message. Otherwise an empty message comes first, which no pickle is.
Then come the number of parts and each part, all with the same tag. Locks keep other threads'
messages out of that series. They are never held while a call waits for the peer's program.
"""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import MPI

Parts = list[Any]
StartSend = Callable[[Any, int, int], MPI.Request]
LARGE = 1 << 16

pickle = MPI.Pickle()
_sending = threading.RLock()
_matching = threading.RLock()


def dump(obj: Any) -> Parts:
    """The parts of ``obj``."""
    data, buffers = pickle.dumps_oob(obj)
    return [data, *buffers]


def load(parts: Parts) -> Any:
    """The object, which keeps using the buffers' memory."""
    return pickle.loads_oob(parts[0], parts[1:])


def allocate(size: int) -> Any:
    """Memory for a part. numpy does not clear it, and asks for huge pages."""
    return bytearray(size) if size < LARGE else np.empty(size, np.uint8)


def send(start: StartSend, parts: Parts, dest: int, tag: int) -> list[MPI.Request]:
    """Start to send ``parts``. ``start`` is a communicator's ``Isend``, or that of another mode."""
    with _sending:
        if len(parts) == 1:
            return [start(parts[0], dest, tag)]
        return [start(part, dest, tag) for part in (b"", len(parts).to_bytes(8), *parts)]


def match(
    comm: MPI.Comm, source: int, tag: int, status: MPI.Status, blocking: bool = True
) -> list[tuple[MPI.Message, int]]:
    """The message and the size of each part of the next object, or none if it has not come."""
    while True:
        with _matching:
            message = comm.Improbe(source, tag, status)
            if message is not None:
                size = status.Get_count()
                if size or status.source == MPI.PROC_NULL:
                    return [(message, size)]
                message.Recv(bytearray())
                return _match_series(comm, status)
        if not blocking:
            return []
        comm.Probe(source, tag)


def _match_series(comm: MPI.Comm, status: MPI.Status) -> list[tuple[MPI.Message, int]]:
    source, tag, count = status.source, status.tag, bytearray(8)
    comm.Recv(count, source, tag)
    matched = [
        (comm.Mprobe(source, tag, status), status.Get_count()) for _ in range(int.from_bytes(count))
    ]
    status.Set_elements(MPI.BYTE, sum(size for _, size in matched))
    return matched


def receive(comm: MPI.Comm, source: int, tag: int, status: MPI.Status) -> Parts:
    """The parts of the next object."""
    parts = []
    for message, size in match(comm, source, tag, status):
        parts.append(part := allocate(size))
        message.Recv(part)
    return parts
