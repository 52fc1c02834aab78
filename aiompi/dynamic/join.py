"""``Comm.Join``: two processes that share a socket connect through a port.

Both open a port and send its name. The one with the greater name accepts, and the other connects.
Each then sends one byte that says whether it succeeded, so that neither waits for a failed partner.
"""

import asyncio
import contextlib
import os
import socket
from typing import Any

from aiompi._util.arguments import at_least
from aiompi._util.coroutine import call_coroutine
from aiompi.comm.communicator import COMM_SELF, Intercomm
from aiompi.comm.constructors import Pending
from aiompi.comm.info import Info
from aiompi.dynamic.ports import Close_port, Open_port, parse_port_name
from aiompi.errors import ArgumentValueError, ErrorClass, MPIError

GREETING = b"aiompi Join\0"
SUCCEEDED, FAILED = b"1", b"0"


def _error(text: str) -> MPIError:
    return MPIError(f"Join: {text}", ErrorClass.PORT)


async def _read(sock: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        part = await asyncio.get_running_loop().sock_recv(sock, count - len(data))
        if not part:
            raise _error("the other process closed the socket")
        data += part
    return data


async def _other_succeeded(sock: socket.socket) -> None:
    if await _read(sock, 1) != SUCCEEDED:
        raise _error("the other process failed, or cancelled its call")


async def _read_port_name(sock: socket.socket) -> str:
    for byte in GREETING:  # one at a time, since other data may be shorter
        if (await _read(sock, 1))[0] != byte:
            raise _error("the socket has other data; read it first, and call Join at both ends")
    name = (await _read(sock, int.from_bytes(await _read(sock, 2)))).decode(errors="replace")
    with contextlib.suppress(ArgumentValueError):
        if name == name.strip() and parse_port_name(name, "Join")[2] is not None:
            return name
    raise _error("the other process sent a malformed port name")


async def _connect(sock: socket.socket, ours: str) -> Intercomm:
    theirs = await _read_port_name(sock)
    if theirs == ours:
        raise _error("the other end sends back what it gets; call Join at both ends")
    call = COMM_SELF.Accept if ours > theirs else COMM_SELF.Connect
    joining = asyncio.ensure_future(call(max(ours, theirs)))
    other = asyncio.ensure_future(_other_succeeded(sock))
    try:
        for task in asyncio.as_completed([joining, other]):
            if await task is not None:
                sock.send(SUCCEEDED, socket.MSG_NOSIGNAL)
        return joining.result()
    except BaseException:
        joining.cancel()
        other.cancel()
        await asyncio.gather(joining, other, return_exceptions=True)
        if not joining.cancelled() and joining.exception() is None:
            joining.result().Revoke()
        raise


def _duplicate_socket(fd: Any) -> socket.socket:
    number = at_least(0, fd, "Join: fd")
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError, OverflowError):
        stack.callback(os.close, copy := os.dup(number))
        sock = socket.socket(fileno=copy)
        stack.pop_all()
        stack.enter_context(sock)
        if sock.type == socket.SOCK_STREAM and sock.getpeername() is not None:
            stack.pop_all()
            return sock
    raise ArgumentValueError(f"Join: fd is {number}; give that of a connected stream socket")


def comm_join(fd: Any) -> Pending[Intercomm]:
    """``Comm.Join``."""
    return call_coroutine("Join", lambda: _join(fd))


async def _join(fd: Any) -> Intercomm:
    with _duplicate_socket(fd) as sock:
        # The other process can reach the address at which it is connected already.
        is_ip = sock.family in (socket.AF_INET, socket.AF_INET6)
        hints = {"ip_address": sock.getsockname()[0].removeprefix("::ffff:")} if is_ip else {}
        port = Open_port(Info.Create(hints))
        was_blocking = os.get_blocking(sock.fileno())  # the program's descriptor shares this flag
        try:
            sock.setblocking(False)
            sock.sendall(GREETING + len(port).to_bytes(2) + port.encode(), socket.MSG_NOSIGNAL)
            return await _connect(sock, port)
        except BaseException as error:
            with contextlib.suppress(OSError):
                sock.send(FAILED, socket.MSG_NOSIGNAL)
            if isinstance(error, OSError):
                raise _error(f"the socket failed: {error}") from error
            raise
        finally:
            os.set_blocking(sock.fileno(), was_blocking)
            with contextlib.suppress(MPIError):  # leaving the job has closed it
                Close_port(port)
