"""The two line protocols between a rank and its launcher. No I/O.

PMI-1 is a request and a reply, each a line of ``key=value`` pairs that starts with ``cmd=``.
Our server adds two things. A barrier that can never complete is answered with ``rc=1`` and
the ranks that ``exited``, ``died`` or are ``absent``. And ``cmd=barrier_cancel``, which has no
reply of its own, has a barrier that is still open answered with ``rc=1``.

PMI pushes nothing, so our launcher has a control channel beside it, with a JSON object a line:

============  ========  ======================================================================
``kind``      From      Fields
============  ========  ======================================================================
``leave``     rank      ``session``, ``clean``, ``account`` of the exception that ended it
``fail``      rank      ``status`` to come, whether it ``exited`` on purpose, ``account``
``missing``   rank      ``reason`` why there is no program to run
``heard``     rank      it got ``describe``, and so is not blocked
``waits``     rank      ``state``: the answer to ``describe``
``stalled``   rank      (if wanted) an operation has waited too long
``blocked``   rank      ``blocked``: its long waits, if any, and whether it was ``asked``
``counts``    rank      (if wanted) ``counts``: the counters of a session that ends
``clock``     rank      (with ``span``) ``offset`` of the wall clock from the monotonic one
``span``      rank      (if wanted) ``span``: a finished operation, for the trace
``gone``      launcher  ``session``, ``rank``, ``left``
``describe``  launcher
``question``  launcher  asks for ``blocked`` again
``abort``     launcher  ``rank`` that asked, ``status``: from a rendezvous, which can kill nobody
============  ========  ======================================================================

A session's number is that of the barrier which began it, counted from 1.
"""

import errno
import json
import select
import socket
import time
from typing import Any

_ENCODER = json.JSONEncoder(default=list)
LONGEST_LINE = 16 << 20

TRANSIENT = (errno.ENOBUFS, errno.ENOMEM)
"""The kernel is short of memory for the moment. The socket is unharmed."""
RETRY_DELAY, RETRY_TIME = 0.002, 30.0


def send_all(sock: socket.socket, data: bytes) -> None:
    """Block until ``data`` is sent, whatever the socket's mode. Transient errors are waited out."""
    rest, deadline = memoryview(data), time.monotonic() + RETRY_TIME
    while rest:
        try:
            rest = rest[sock.send(rest, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            # The launcher always reads, so this wait is short.
            room = select.poll()
            room.register(sock, select.POLLOUT)
            room.poll()
        except OSError as error:
            if error.errno not in TRANSIENT or time.monotonic() > deadline:
                raise
            time.sleep(RETRY_DELAY)


class Lines:
    """Cuts a byte stream into lines. Of each it keeps at most `LONGEST_LINE` bytes."""

    def __init__(self) -> None:
        self._rest = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """The lines that ``data`` completes, without their newlines."""
        *ends, begun = data.split(b"\n")
        lines = []
        for end in ends:
            lines.append(bytes(self._rest) + end[: LONGEST_LINE - len(self._rest)])
            self._rest.clear()
        self._rest += begun[: LONGEST_LINE - len(self._rest)]
        return lines


def encode_pmi(command: str, /, **fields: object) -> bytes:
    """One PMI line. Fields keep their order, on which Slurm depends."""
    pairs = "".join(f" {key}={value}" for key, value in fields.items())
    return f"cmd={command}{pairs}\n".encode()


def decode_pmi(line: bytes) -> dict[str, str]:
    """The fields of a PMI line."""
    pairs = (pair.partition("=") for pair in line.decode(errors="replace").split())
    return {key: value for key, _, value in pairs}


def encode_control(kind: str, /, **fields: object) -> bytes:
    """One line of the control channel. A range becomes a list."""
    return _ENCODER.encode({"kind": kind, **fields}).encode() + b"\n"


def decode_control(line: bytes) -> dict[str, Any]:
    """The fields of a control line."""
    message: dict[str, Any] = json.loads(line)
    return message
