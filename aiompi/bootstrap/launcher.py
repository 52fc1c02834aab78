"""The bootstrap under our own launcher: PMI-1, and a control channel beside it.

A PMI server only answers requests, so all else goes over the control channel. Each message is a
dictionary in the framing of `aiompi._util.framing`:

============  ========  ======================================================================
``kind``      From      Fields
============  ========  ======================================================================
``failing``   rank      ``session``, ``report`` of an exception that will end the session
``leaving``   rank      ``session``, whose flush takes long
``leave``     rank      ``session``, ``clean``, ``report`` of the exception that ended it
``watch``     rank      ``session``, ``ranks`` whose leave concerns it
``fail``      rank      ``status`` to come, whether it ``exited`` on purpose, ``report``
``missing``   rank      ``reason`` why there is no program to run
``heard``     rank      it got ``describe``, so its event loop is running
``waits``     rank      ``state``: the answer to ``describe``
``stalled``   rank      (if wanted) an operation has waited too long
``blocked``   rank      ``blocked``: its long waits; or all its waits, for a ``question``
``counts``    rank      (if wanted) ``counts``: the counters of a session that ends
``clock``     rank      (with ``span``) ``offset`` of the wall clock from the monotonic one
``span``      rank      (if wanted) ``span``: a finished operation, for the trace
``exits``     launcher  ``session``, ``exits``, and whether it is the ``answer`` to a ``watch``
``describe``  launcher  asks for ``waits``
``question``  launcher  ``number``: asks for ``blocked``
``absent``    launcher  ``session`` 0, ``ranks`` that a rendezvous server still waits for, as text
``abort``     launcher  ``rank`` that asked, ``status``: from a rendezvous server, which can't kill
============  ========  ======================================================================

A session's number is that of the barrier which began it, counted from 1. A rank reads the channel
only inside a session. Messages that come early wait in the socket, and those of an earlier session
are dropped by their number.
"""

import contextlib
import os
import select
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from aiompi._util.framing import MessageDecoder, encode_message
from aiompi._util.sockets import TRANSIENT, send_all
from aiompi.bootstrap.base import RankExit
from aiompi.bootstrap.environment import WANTED, JobEnvironment
from aiompi.bootstrap.exit import describe_exception, exit_status, flush_output
from aiompi.bootstrap.pmi import PmiBootstrap, Reply, succeeded
from aiompi.errors import MPIError, PeerLeftError, ProcFailedError


def encode_control(kind: str, /, **fields: object) -> bytes:
    """One message of the control channel."""
    return encode_message({"kind": kind, **fields})


class LauncherBootstrap(PmiBootstrap):
    """A rank that ``python -m aiompi.launch`` started."""

    brings_notices = finds_deadlocks = True
    _launcher = "the launcher"
    # The launcher reads all output before it aborts.
    _flush_before_abort = staticmethod(flush_output)

    def _connect(self, job_env: JobEnvironment) -> None:
        super()._connect(job_env)
        self._control = self._control_socket(job_env)
        self._control.set_inheritable(False)
        self._control.setblocking(False)
        self.wanted = frozenset(os.environ.pop(WANTED, "").split())
        self._decoder = MessageDecoder()
        self._unhandled: list[dict[str, Any]] = []
        self._unanswered = 0
        self._sending = threading.Lock()
        self._describe_waits: Callable[[], object] = list

    def _control_socket(self, job_env: JobEnvironment) -> socket.socket:
        return socket.socket(fileno=job_env.control_fd)

    async def enter(self, card: bytes, describe_waits: Callable[[], object]) -> None:
        await super().enter(card, describe_waits)
        self._describe_waits = describe_waits

    def host(self, rank: int) -> int:
        return 0 if self.local_size == self.size else super().host(rank)

    def announce_failure(self) -> None:
        self._send("failing", session=self._session, report=describe_exception(sys.exception()))

    def announce_leave(self) -> None:
        self._send("leaving", session=self._session)

    def leave(self, *, clean: bool) -> None:
        if self._inside:
            super().leave(clean=clean)
            self._describe_waits = list
            # Report the error now: peers may fail because of it before this rank has unwound.
            report = describe_exception(None if clean else sys.exception())
            self._send("leave", session=self._session, clean=clean, report=report)

    def fileno(self) -> int | None:
        return None if self._disowned else self._control.fileno()

    def watch(self, ranks: list[int]) -> None:
        self._unanswered += 1
        self._send("watch", session=self._session, ranks=ranks)

    def state_of(self, rank: int) -> str:
        self.watch([rank])
        with contextlib.suppress(MPIError):  # the next poll finds that too
            while self._unanswered:
                if not self._read():
                    readable = select.poll()
                    readable.register(self._control.fileno(), select.POLLIN)
                    readable.poll()
            answer = next(each for each in reversed(self._unhandled) if each.get("answer"))
            return "".join(state for _, state in answer["exits"])
        return ""

    def poll(self) -> list[RankExit]:
        notices: list[RankExit] = []
        while self._inside and (self._unhandled or self._read()):
            messages, self._unhandled = self._unhandled, []
            for message in messages:
                if message["kind"] == "describe":
                    self._describe()
                elif message["kind"] == "question":
                    if self.on_question is not None:
                        self.on_question(message["number"])
                elif message["kind"] == "abort":
                    self._obey_abort(message["rank"], message["status"])
                elif message["session"] == self._session:
                    notices += map(RankExit._make, message["exits"])
        return notices

    def _read(self) -> bool:
        """Read from the control channel, for `poll` to handle. False if nothing has come."""
        data = self._receive()
        for message in self._decoder.feed(data):
            self._unanswered -= message.get("answer", False)
            self._unhandled.append(message)
        return bool(data)

    def _describe(self) -> int:
        """A rank that computes does not answer, and so the launcher shows its stack instead."""
        if self.postpone is None or not self.postpone(self._describe):
            self._send("heard")
            self._send("waits", state=self._describe_waits())
        return 0  # a finished job

    def tell(self, kind: str, **fields: object) -> None:
        self._send(kind, **fields)

    def report_failure(self, error: BaseException, status: int) -> None:
        """Tell the launcher, which prints it, that ``error`` is ending this process."""
        if self.before_failure is not None:
            self.before_failure()
        exited = isinstance(error, SystemExit)
        self._send("fail", status=status, exited=exited, report=describe_exception(error))

    def report_no_program(self, reason: str) -> None:
        """Tell the launcher that the program can't be found. It says so once, for all ranks."""
        self._send("missing", reason=reason)

    def disown(self) -> None:
        super().disown()
        self._control.close()

    def _obey_abort(self, rank: int, status: int) -> NoReturn:
        flush_output()
        with contextlib.suppress(OSError):
            os.write(2, f"aiompi: rank {rank} called Abort({status})\n".encode())
        os._exit(exit_status(status))

    def _abandon_barrier(self) -> None:
        """Cancel the barrier, so that a later `enter` joins the same session as the peers."""
        with contextlib.suppress(MPIError):
            self._pmi.tell("barrier_cancel")
            if succeeded(self._pmi.reply()):
                # Too late: the others have begun the session, and must not wait for this rank.
                self._session += 1
                self._inside = True
                self.leave(clean=False)

    def _barrier_error(self, reply: Reply) -> MPIError:
        died = "died" in reply
        ranks = [int(rank) for rank in reply["died" if died else "exited"].split(",")]
        names = ", ".join(f"rank {rank}" for rank in ranks)
        start = f"rank {self.rank} can't join the job: {names}"
        if died:
            return ProcFailedError(f"{start} died", ranks)
        return PeerLeftError(f"{start} exited without joining; all ranks must join equally often")

    def _at_exit(self) -> None:
        self.leave(clean=False)
        self.disown()

    def _receive(self) -> bytes:
        try:
            data = self._control.recv(65536)
        except BlockingIOError:
            return b""
        except OSError as error:
            if error.errno in TRANSIENT:
                return b""
            raise MPIError(f"lost the connection to {self._launcher}: {error.strerror}") from None
        if not data:
            raise MPIError(f"{self._launcher} closed the control channel")
        return data

    def _send(self, kind: str, **fields: object) -> None:
        data = encode_control(kind, **fields)
        with self._sending, contextlib.suppress(OSError):
            send_all(self._control, data)
