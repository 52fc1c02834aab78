"""PMI-1: its line format, a client, and the bootstrap under a process manager such as Hydra.

Each request and each reply is a line of ``key=value`` pairs that starts with ``cmd=``.

Requests are written whole and never pipelined, as Slurm requires. Every request is a blocking
round trip to the launcher except the barrier, which waits for peers and so is awaited. The
client remembers that a reply is outstanding, so an interrupted call leaves the stream in step.
"""

import atexit
import contextlib
import os
import re
import socket
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NoReturn

from aiompi._util.sockets import TRANSIENT, send_all
from aiompi.bootstrap.base import SECRET_SIZE, FenceBootstrap
from aiompi.bootstrap.environment import JobEnvironment
from aiompi.bootstrap.exit import exit_status, let_output_arrive
from aiompi.bootstrap.mpi4py_import import real_module
from aiompi.errors import MPIError

LONGEST_LINE = 16 << 20
# Some servers limit a whole line to 1024 bytes, whatever they say of values.
CHUNK = 512
# Each chunk ends with one of these marks, so none is empty: Hydra kills the job for that.
MORE, END = "+", "."

Reply = dict[str, str]


class PmiConnectionError(MPIError):
    """The PMI server is gone."""


class LineDecoder:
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


def succeeded(reply: Reply) -> bool:
    """Whether the server granted the request. Some leave ``rc`` out when they do."""
    return reply.get("rc", "0") == "0"


class PmiClient:
    """One connection to a PMI-1 server. It takes over a socket, or its descriptor."""

    def __init__(self, sock: socket.socket | int) -> None:
        self._socket = socket.socket(fileno=sock) if isinstance(sock, int) else sock
        self._socket.set_inheritable(False)
        self._socket.setblocking(True)
        self._lines = LineDecoder()
        self._replies: deque[bytes] = deque()
        self.reply_pending = False
        """Whether the last request's reply is still to be taken."""
        self.call("init", pmi_version=1, pmi_subversion=1)
        longest = self._ask("get_maxes", "vallen_max")
        if not (len(longest) < 20 and longest.isdecimal() and int(longest) > 2):
            raise MPIError(f"the launcher's PMI values have no room: vallen_max={longest[:20]}")
        self._chunk = min(CHUNK, int(longest) - 2)
        self.kvsname = self._ask("get_my_kvsname", "kvsname")

    def put(self, key: str, value: bytes) -> None:
        """Publish ``value``, of any length. Others can read it after the next barrier."""
        text = value.hex()
        for index, start in enumerate(range(0, len(text) or 1, self._chunk)):
            stop = start + self._chunk
            chunk = text[start:stop] + (MORE if stop < len(text) else END)
            self.call("put", kvsname=self.kvsname, key=f"{key}-{index}", value=chunk)

    def get(self, key: str) -> bytes:
        """What some rank published under ``key``."""
        chunks: list[str] = []
        while not chunks or chunks[-1].endswith(MORE):
            chunks.append(
                self._ask("get", "value", kvsname=self.kvsname, key=f"{key}-{len(chunks)}")
            )
        try:
            return bytes.fromhex("".join(chunk[:-1] for chunk in chunks))
        except ValueError as error:
            raise MPIError(f"the launcher's PMI value of {key} is malformed: {error}") from None

    def _ask(self, command: str, wanted: str, /, **fields: object) -> str:
        reply = self.call(command, **fields)
        if wanted not in reply:
            raise MPIError(f"the launcher's reply to the PMI {command} has no {wanted}")
        return reply[wanted]

    def call(self, command: str, /, **fields: object) -> Reply:
        """Make a round trip. Raises `MPIError` if the server refuses."""
        self.request(command, **fields)
        reply = self.reply()
        if not succeeded(reply):
            subject = f" of {fields['key']}" if "key" in fields else ""
            reason = reply.get("msg", f"rc={reply['rc']}")
            raise MPIError(f"the launcher refused the PMI {command}{subject}: {reason}")
        return reply

    def request(self, command: str, /, **fields: object) -> None:
        """Send a request whose reply is taken with `reply` or `wait_reply`."""
        if self.reply_pending:
            self.reply()
        self.tell(command, **fields)
        self.reply_pending = True

    def tell(self, command: str, /, **fields: object) -> None:
        """Send a line that has no reply."""
        try:
            send_all(self._socket, encode_pmi(command, **fields))
        except OSError as error:
            raise PmiConnectionError(f"lost the PMI connection to the launcher: {error}") from None

    def reply(self) -> Reply:
        """Block until the reply comes."""
        while not self._replies:
            self._receive()
        self.reply_pending = False
        return decode_pmi(self._replies.popleft())

    async def wait_reply(self) -> Reply:
        """Wait for the reply. If this is cancelled, the reply stays outstanding."""
        # Not at the top: the launcher imports this package, and asyncio would slow its start.
        import asyncio

        loop, fd = asyncio.get_running_loop(), self._socket.fileno()
        readable = asyncio.Event()
        loop.add_reader(fd, readable.set)
        try:
            while not self._replies:
                if not self._receive(socket.MSG_DONTWAIT):
                    await readable.wait()
                    readable.clear()
        finally:
            loop.remove_reader(fd)
            # uvloop makes whatever it watches non-blocking.
            self._socket.setblocking(True)
        return self.reply()

    def wait_closed(self, timeout: float) -> None:
        """Block until the server hangs up, or has been silent for ``timeout`` seconds."""
        self._socket.settimeout(timeout)
        with contextlib.suppress(OSError):
            while self._socket.recv(4096):
                pass

    def close(self) -> None:
        """Give up this process's copy of the connection, without telling the server."""
        self._socket.close()

    def _receive(self, flags: int = 0) -> bool:
        try:
            data = self._socket.recv(4096, flags)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno in TRANSIENT:
                return False
            raise PmiConnectionError(f"lost the PMI connection to the launcher: {error}") from None
        if not data:
            raise PmiConnectionError("the launcher closed the PMI connection")
        self._replies += self._lines.feed(data)
        return True


MAPPING_KEY = "PMI_process_mapping"
MAPPING_TOKEN = re.compile(r",?(?:\((\d+),(\d+),(\d+)\)|(\d+)|(\[)|(\]))(?:x(\d+))?")


def parse_mapping(text: str, size: int) -> list[int] | None:
    """The host of each of ``size`` ranks, by a ``PMI_process_mapping``, or None if it is malformed.

    ``(vector,(0,2,4),(2,1,2))`` puts four ranks on each of hosts 0 and 1, then two on host 2. MPICH
    also writes bare host numbers, and repeats as ``[...]x3``. A mapping that is too short repeats.
    """
    whole = re.fullmatch(r"\(vector(,.*)\)", text.replace(" ", ""))
    if whole is None:
        return None
    body, position = whole[1], 0
    groups: list[list[int]] = [[]]
    while token := MAPPING_TOKEN.match(body, position):
        position = token.end()
        first, count, each, bare, opening, closing, repeats = token.groups()
        if opening:
            groups.append([])
            continue
        if closing:
            if len(groups) == 1:
                return None
            hosts = groups.pop()
        elif bare:
            hosts = [int(bare)]
        else:
            ranks = min(size, int(count) * int(each))
            # The ranks of a host share one int, since every rank keeps this list.
            numbers = range(int(first), int(first) + int(count))
            hosts = list(islice((host for host in numbers for _ in range(int(each))), ranks))
        groups[-1] += hosts * min(int(repeats or 1), size // max(len(hosts), 1) + 1)
    if position < len(body) or len(groups) > 1 or not groups[0]:
        return None
    return [groups[0][rank % len(groups[0])] for rank in range(size)]


class PmiBootstrap(FenceBootstrap):
    """A rank that a PMI-1 process manager started. A join is a fixed number of round trips."""

    job = ""
    _appnum: int | None = None
    _shares_pmi = False
    _flush_before_abort = staticmethod(let_output_arrive)

    def __init__(self, job_env: JobEnvironment) -> None:
        self.rank, self.size, self.local_size = job_env.rank, job_env.size, job_env.local_size
        self._cards: dict[int, bytes] = {}
        self._hosts: Sequence[int] | None = None
        self._connect(job_env)
        atexit.register(self._at_exit)

    async def renew(self, card: bytes, describe_waits: Callable[[], object]) -> None:
        self.appnum()  # other tasks run on, and could not ask during the barrier
        self._inside = False
        try:
            await self.enter(card, describe_waits)
        finally:
            self._inside = not self._disowned

    def appnum(self) -> int:
        if self._appnum is None:
            self._pmi.request("get_appnum")
            number = self._pmi.reply().get("appnum", "")
            self._appnum = int(number) if re.fullmatch("[0-9]{1,9}", number) else 0  # Slurm says -1
        return self._appnum

    def card(self, rank: int) -> bytes:
        if rank not in self._cards:
            self._cards[rank] = self._pmi.get(f"aiompi-{self._session}-card-{rank}")
        return self._cards[rank]

    def host(self, rank: int) -> int:
        if self._hosts is None:
            # Without a mapping, all ranks can agree only on whether there is a single host.
            unknown = [0] * self.size if self.local_size == self.size else range(self.size)
            self._hosts = self._ask_for_hosts() or unknown
        return self._hosts[rank]

    def abort(self, status: int) -> NoReturn:
        self._flush_before_abort()
        with contextlib.suppress(MPIError):
            self._pmi.tell("abort", exitcode=exit_status(status))
            # A manager that saw the exit before the request would choose the status itself.
            self._pmi.wait_closed(timeout=1)
        os._exit(exit_status(status))

    def disown(self) -> None:
        super().disown()
        self._pmi.close()

    def _connect(self, job_env: JobEnvironment) -> None:
        self._pmi = PmiClient(self._pmi_socket(job_env))
        self.job = self.job or self._pmi.kvsname
        if not self.local_size:  # Slurm has no variable for it
            hosts = self._hosts = self._ask_for_hosts() or range(self.size)
            self.local_size = hosts.count(hosts[self.rank])

    def _pmi_socket(self, job_env: JobEnvironment) -> socket.socket:
        # The real mpi4py's library may have the same connection. It then has to finalize it.
        self._shares_pmi = bool((real := real_module()) and real.Is_initialized())
        return socket.socket(fileno=os.dup(job_env.pmi_fd) if self._shares_pmi else job_env.pmi_fd)

    def _ask_for_hosts(self) -> list[int] | None:
        self._pmi.request("get", kvsname=self._pmi.kvsname, key=MAPPING_KEY)
        reply = self._pmi.reply()
        return parse_mapping(reply.get("value", ""), self.size) if succeeded(reply) else None

    async def _exchange(self, card: bytes) -> bytes:
        if self._pmi.reply_pending:
            # Perhaps an abandoned barrier, which waits for peers and must not block the loop.
            await self._pmi.wait_reply()
        prefix = f"aiompi-{self._session + 1}"
        self._pmi.put(f"{prefix}-card-{self.rank}", card)
        if self.rank == 0:
            self._pmi.put(f"{prefix}-secret", os.urandom(SECRET_SIZE))
        self._pmi.request("barrier_in")
        try:
            reply = await self._pmi.wait_reply()
        except BaseException:
            self._abandon_barrier()
            raise
        if not succeeded(reply):
            raise self._barrier_error(reply)
        self._session += 1
        self._cards = {self.rank: card}
        return self._pmi.get(f"{prefix}-secret")

    def _abandon_barrier(self) -> None:
        """PMI can't take a rank out of a barrier, so the others begin this session without it."""
        self._session += 1

    def _barrier_error(self, reply: Reply) -> MPIError:
        return MPIError(f"rank {self.rank} can't join: the PMI barrier gave rc={reply['rc']}")

    def _at_exit(self) -> None:
        # After `finalize` a manager lets the other ranks run on, whatever this one's status.
        with contextlib.suppress(MPIError):
            if status := self._status_at_exit():
                self._flush_before_abort()
                self._pmi.tell("abort", exitcode=status)
            elif not (self._pmi.reply_pending or self._shares_pmi):
                self._pmi.call("finalize")
        self.disown()
