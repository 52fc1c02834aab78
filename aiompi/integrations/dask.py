"""The ``aiompi://host:port`` back end of `dask.distributed`, which finds it by its entry point.

Each Dask comm is one `aiompi.runtime.client_server.Connection`. A Dask message is a list of frames.
It travels as that list, with the length in place of each long frame. The long frames follow as
buffers, so they go straight from the sender's memory to where the receiver keeps them.
"""

import asyncio
import contextlib
import logging
import os
import secrets
import sys
import weakref
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import msgpack
from distributed.comm.addressing import get_address_host, parse_host_port, unparse_host_port
from distributed.comm.core import (
    BaseListener,
    Comm,
    CommClosedError,
    Connector,
    FatalCommClosedError,
)
from distributed.comm.tcp import TCP, BaseTCPBackend
from distributed.comm.utils import ensure_concrete_host, from_frames, to_frames
from distributed.core import Status
from distributed.deploy.local import LocalCluster
from distributed.protocol.utils import host_array
from distributed.system import MEMORY_LIMIT
from distributed.utils import ensure_memoryview, get_ip

from aiompi import BYTE, Request
from aiompi import Status as ReceiveStatus
from aiompi.core.futures import ignore_outcome
from aiompi.errors import ArgumentValueError, MPIError
from aiompi.runtime import client_server
from aiompi.runtime.client_server import Connection

log = logging.getLogger("aiompi")

SCHEME = "aiompi://"
LONG_FRAME = 32 * 1024
LOCAL_SECRET = "LOCAL_CLUSTER_AIOMPI_SECRET"
"""The variable in which a `LocalCluster` passes the secret that it made to its workers."""
SPIN = 0.0
"""A Dask process that polled would keep the GIL from its own tasks."""


def _secret(connection_args: dict[str, Any]) -> bytes:
    """The secret of this process's comms. It also checks Dask's security settings."""
    if connection_args.get("require_encryption") and os.environ.get("AIOMPI_TLS") != "always":
        raise MPIError("Dask's configuration requires encryption; set AIOMPI_TLS=always")
    try:
        return client_server.find_secret(None, f"Dask over {SCHEME}")
    except ArgumentValueError:
        clusters = [each for each in LocalCluster._instances if isinstance(each, LocalCluster)]
        if any(cluster.status == Status.starting for cluster in clusters):
            os.environ.setdefault(LOCAL_SECRET, secrets.token_hex(16))
        if LOCAL_SECRET not in os.environ:
            raise
        return os.environ[LOCAL_SECRET].encode()


def _long_frames(frames: Any) -> dict[int, int]:
    """The length of each long frame, by its index. Raises `MPIError` for a bad list."""
    if type(frames) is not list or not frames:
        raise MPIError("the peer sent a message that is not a list of frames")
    lengths = {}
    for index, frame in enumerate(frames):
        if type(frame) is int and frame >= LONG_FRAME:
            lengths[index] = frame
        elif type(frame) not in (bytes, bytearray):
            raise MPIError(f"the peer sent a list of frames whose item {index} is not a frame")
    if lengths and sum(lengths.values()) > MEMORY_LIMIT:
        raise MPIError(f"the peer sent a message longer than our memory of {MEMORY_LIMIT} bytes")
    return lengths


class AiompiComm(Comm):
    """One end of a connection. As over TCP, a write does not wait for its reader."""

    def __init__(self, connection: Connection, peer_address: str, deserialize: bool) -> None:
        super().__init__(deserialize=deserialize)
        self._connection = connection
        # Dask reads these two by their private names.
        self._local_addr, self._peer_addr = SCHEME + connection.local_address, SCHEME + peer_address
        self._reading, self._writing = asyncio.Lock(), asyncio.Lock()
        self._closed = False
        self._last_messages: deque[list[Any]] = deque()
        """What the peer sent before it closed, and Dask has not read yet."""
        self._draining: asyncio.Task[None] | None = None
        loop = asyncio.get_running_loop()
        self._abort_soon = weakref.finalize(self, _abort_on, loop, connection)
        self._abort_soon.atexit = False
        connection.when_peer_gone(partial(_start_draining, weakref.ref(self)))

    @property
    def local_address(self) -> str:
        return self._local_addr

    @property
    def peer_address(self) -> str:
        return self._peer_addr

    @property
    def extra_info(self) -> dict[str, str]:
        return {"transport": self._connection.transport}

    async def write(self, msg: Any, serializers: Any = None, on_error: str = "message") -> int:
        if self._closed or self._connection.peer_gone:
            raise CommClosedError(f"in {self}: the connection is closed")
        frames = await self._to_frames(msg, serializers, on_error)
        long_frames, nbytes = [], 0
        for index, frame in enumerate(frames):
            view = frame if type(frame) is bytes else ensure_memoryview(frame)
            nbytes += len(view)
            if len(view) >= LONG_FRAME:
                long_frames.append(view)
                frames[index] = len(view)
            elif view is not frame or type(frame) is memoryview:
                frames[index] = bytearray(view)  # so that its array arrives writable
        comm = self._connection.comm
        async with self._writing:
            try:  # the next call reports the loss of the peer
                ignore_outcome(await comm.isend(frames, 0))
                for view in long_frames:
                    ignore_outcome(await comm.Isend([view, BYTE], 0))
            except BaseException as error:  # the peer could not find the start of the next message
                self.abort()
                if isinstance(error, MPIError):
                    raise CommClosedError(f"in {self}: {error}") from error
                raise
        return nbytes

    async def _to_frames(self, msg: Any, serializers: Any, on_error: str) -> list[Any]:
        # Most messages are plain msgpack. Dask would first weigh one, which takes much longer than
        # packing it, to see if a thread should. But msgpack holds the GIL in a thread too.
        with contextlib.suppress(Exception):  # Dask then deals with it, or reports it
            return [msgpack.packb(msg)]
        compresses = self.handshake_options.get("compression")  # only that needs shards
        frames: list[Any] = await to_frames(
            msg,
            allow_offload=self.allow_offload,
            serializers=serializers,
            on_error=on_error,
            context={
                "sender": self.local_info,
                "recipient": self.remote_info,
                **self.handshake_options,
            },
            frame_split_size=TCP.max_shard_size if compresses else sys.maxsize,
        )
        return frames

    async def read(self, deserializers: Any = None) -> Any:
        async with self._reading:
            frames = self._last_messages.popleft() if self._last_messages else await self._receive()
        return await from_frames(
            frames,
            deserialize=self.deserialize,
            deserializers=deserializers,
            allow_offload=self.allow_offload,
        )

    async def _receive(self) -> list[Any]:
        if self._closed:
            raise CommClosedError(f"in {self}: the connection is closed")
        comm, requests = self._connection.comm, []
        try:
            frames: list[Any] = await comm.recv(source=0)
            if lengths := _long_frames(frames):
                for index, length in lengths.items():
                    frames[index] = host_array(length)
                    requests.append(await comm.Irecv([frames[index], BYTE], 0))
                statuses = [ReceiveStatus() for _ in requests]
                await Request.Waitall(requests, statuses)
                # The rest of a short frame would be whatever this memory held before.
                if [each.Get_count(BYTE) for each in statuses] != list(lengths.values()):
                    raise MPIError("the peer sent a frame that is shorter than it announced")
        except BaseException as error:
            self._closed = True
            self._abort_soon()
            for request in requests:
                ignore_outcome(request)
            if isinstance(error, MPIError):
                raise CommClosedError(f"in {self}: {error}") from error
            raise
        return frames

    async def _drain(self) -> None:
        """Take the last messages of a peer that is closing, so that it need not wait for Dask."""
        with contextlib.suppress(CommClosedError):
            async with self._reading:
                while True:
                    self._last_messages.append(await self._receive())

    async def close(self) -> None:
        self._closed = True
        self._last_messages.clear()
        async with self._writing:
            await self._connection.close()

    def abort(self) -> None:
        self._closed = True
        self._last_messages.clear()
        self._abort_soon()

    def closed(self) -> bool:
        return self._closed and not self._last_messages


def _abort_on(loop: asyncio.AbstractEventLoop, connection: Connection) -> None:
    """Dask aborts from finalizers too, which may run in any thread and in the middle of a poll."""
    if not connection.closed:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(connection.abort)


def _start_draining(reference: "weakref.ref[AiompiComm]") -> None:
    comm = reference()
    if comm is not None and comm._draining is None and not comm._closed:
        comm._draining = asyncio.create_task(comm._drain())


class AiompiConnector(Connector):
    """Dask repeats an attempt that raises `OSError`, unless that is a `FatalCommClosedError`."""

    async def connect(
        self, address: str, deserialize: bool = True, **connection_args: Any
    ) -> AiompiComm:
        where, secret = unparse_host_port(*parse_host_port(address)), _secret(connection_args)
        try:
            connection = await client_server.connect(where, secret, allow_pickle=False, spin=SPIN)
        except client_server.Rejected as error:
            raise FatalCommClosedError(str(error)) from None
        except MPIError as error:
            if isinstance(error, ValueError):
                raise
            raise CommClosedError(str(error)) from None
        return AiompiComm(connection, address, deserialize)


class AiompiListener(BaseListener):
    """Calls ``comm_handler`` with each new comm."""

    prefix = SCHEME

    def __init__(
        self,
        address: str,
        comm_handler: Callable[[Comm], Awaitable[None]],
        deserialize: bool = True,
        allow_offload: bool = True,
        default_host: str | None = None,
        default_port: int = 0,
        **connection_args: Any,
    ) -> None:
        super().__init__()
        self._secret = _secret(connection_args)
        self._host, self._port = parse_host_port(address, default_port)
        self._comm_handler = comm_handler
        self._deserialize, self._allow_offload = deserialize, allow_offload
        self._default_host = default_host or _host_facing_scheduler(comm_handler)
        self._listener: client_server.Listener | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        address = unparse_host_port(self._host, self._port)
        try:
            self._listener = await client_server.listen(
                address, self._secret, allow_pickle=False, spin=SPIN
            )
        except MPIError as error:  # Dask tries the next port of a range after EADDRINUSE
            raise error.__cause__ or error from None
        self._host, self._port = parse_host_port(self._listener.address)
        self._start_task(self._accept(self._listener))

    def stop(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            listener.close()

    def _start_task(self, coroutine: Any) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _accept(self, listener: client_server.Listener) -> None:
        with contextlib.suppress(MPIError):  # it has been closed
            while True:
                connection = await listener.accept()
                comm = AiompiComm(connection, connection.peer_address, self._deserialize)
                comm.allow_offload = self._allow_offload
                self._start_task(self._serve(comm))

    async def _serve(self, comm: AiompiComm) -> None:
        if self._listener is None:
            comm.abort()
            return
        try:
            await self.on_connection(comm)
        except CommClosedError as error:
            log.debug("a Dask client closed during its handshake: %s", error)
        else:
            await self._comm_handler(comm)

    @property
    def listen_address(self) -> str:
        return SCHEME + unparse_host_port(self._host, self._port)

    @property
    def contact_address(self) -> str:
        host = ensure_concrete_host(self._host, default_host=self._default_host)
        return SCHEME + unparse_host_port(host, self._port)


def _host_facing_scheduler(comm_handler: Any) -> str | None:
    """A worker's own address on the way to its scheduler. Dask passes that only to TCP."""
    scheduler = getattr(getattr(comm_handler, "__self__", None), "scheduler", None)
    return None if scheduler is None else str(get_ip(get_address_host(scheduler.address)))


class AiompiBackend(BaseTCPBackend):
    """Its addresses are a host and a port, as those of TCP are."""

    _connector_class = AiompiConnector
    _listener_class = AiompiListener
