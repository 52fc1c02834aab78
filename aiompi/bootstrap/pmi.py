"""A PMI-1 client.

Requests are written whole and never pipelined, as Slurm requires. Every request is a blocking
round trip to the launcher except the barrier, which waits for peers and so is awaited. The
client remembers a reply that it is still owed, so an interrupted call leaves the stream in step.
"""

import contextlib
import socket
from collections import deque

from aiompi.bootstrap.wire import TRANSIENT, Lines, decode_pmi, encode_pmi, send_all
from aiompi.errors import MPIError

# Some servers limit a whole line to 1024 bytes, whatever they say of values.
CHUNK = 512
# Each chunk ends with one of these marks, so none is empty: Hydra kills the job for that.
MORE, END = "+", "."

Reply = dict[str, str]


def succeeded(reply: Reply) -> bool:
    """Whether the server granted the request. Some leave ``rc`` out when they do."""
    return reply.get("rc", "0") == "0"


class PmiClient:
    """One connection to a PMI-1 server. It takes over ``fd``."""

    def __init__(self, fd: int) -> None:
        self._socket = socket.socket(fileno=fd)
        self._socket.set_inheritable(False)
        self._socket.setblocking(True)
        self._lines = Lines()
        self._replies: deque[bytes] = deque()
        self.owed = False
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
        if self.owed:
            self.reply()
        self.tell(command, **fields)
        self.owed = True

    def tell(self, command: str, /, **fields: object) -> None:
        """Send a line that has no reply."""
        try:
            send_all(self._socket, encode_pmi(command, **fields))
        except OSError as error:
            raise MPIError(f"lost the PMI connection to the launcher: {error}") from None

    def reply(self) -> Reply:
        """Block until the reply comes."""
        while not self._replies:
            self._receive()
        self.owed = False
        return decode_pmi(self._replies.popleft())

    async def wait_reply(self) -> Reply:
        """Wait for the reply. If this is cancelled, the reply is still owed."""
        # Not at the top: the launcher imports this package, and asyncio would slow its start.
        import asyncio

        loop, fd = asyncio.get_running_loop(), self._socket.fileno()
        readable = asyncio.Event()
        loop.add_reader(fd, readable.set)
        try:
            while not self._replies:
                await readable.wait()
                readable.clear()
                self._receive(socket.MSG_DONTWAIT)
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
        """Give up this process's copy of the connection, without a word to the server."""
        self._socket.close()

    def _receive(self, flags: int = 0) -> None:
        try:
            data = self._socket.recv(4096, flags)
        except BlockingIOError:
            return
        except OSError as error:
            if error.errno in TRANSIENT:
                return
            raise MPIError(f"lost the PMI connection to the launcher: {error}") from None
        if not data:
            raise MPIError("the launcher closed the PMI connection")
        self._replies += self._lines.feed(data)
