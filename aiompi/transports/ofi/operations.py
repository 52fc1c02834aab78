"""What is posted to the endpoint: receive buffers, send buffers and operations on user memory.

Each operation has scratch memory for the provider. Its address, the context, identifies the
operation in a completion.
"""

import ctypes
import mmap
import struct
from collections.abc import Callable
from ctypes import byref, c_void_p

from aiompi.config import Settings
from aiompi.leaf.function import address_of
from aiompi.leaf.memory import Span
from aiompi.transports.ofi import abi
from aiompi.transports.ofi.endpoint import Endpoint
from aiompi.transports.remote import Done

CONTEXT_SIZE = ctypes.sizeof(abi.fi_context2)
REMOTE_ACCESS = abi.FI_REMOTE_READ | abi.FI_REMOTE_WRITE
MESSAGE_START = 256
"""Where a message starts in its bounce buffer. Some processors copy several times more slowly if
the target is a few bytes further into its page than the source, as a socket's buffer would be."""

# The control messages that two transports exchange over the fabric: a kind and four numbers.
CONTROL_LAYOUT = struct.Struct("5Q")
HELLO = 0
"""The first message. It makes the provider connect."""
CLOSE = 1
"""The last message."""
SOURCE = 2
"""Handle, version, key, base: from now on, read this payload there."""
MOVED = 3
"""Handle, version: no read of an earlier version is in flight."""
FETCH = 4
"""Handle, offset, length, tag: a tagged receive waits for this chunk."""
EAGER_CHUNK = 5
"""Handle, 0, length, tag: the first chunk follows, although no receive waits for it yet."""
OPEN_RAILS = 6
"""Send a HELLO on each of the other rails."""
RAIL_SHIFT = 16
"""In SOURCE and FETCH, the number of the rail is above this bit of the handle."""


def whole_pages(nbytes: int) -> Span:
    """Memory that shares no page with the heap: a forked child may lack the registered pages."""
    return Span(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE))


class RegisteredMemory:
    """A span with the address, descriptor and key that the provider needs. It keeps it alive."""

    def __init__(self, endpoint: Endpoint, span: Span, access: int) -> None:
        """Register ``span`` if ``access`` or the provider needs that. Raises `FabricError`."""
        self.endpoint = endpoint
        self.view = Span.__new__(Span)
        self.view.narrow(span, 0, span.nbytes)  # the span may later cover other memory
        self.address = address_of(span)
        self.descriptor = self.key = self.fid = self.posts = 0
        self.closing = False
        rules = endpoint.capabilities.registration
        self.base = self.address if "virt_addr" in rules else 0
        """The address that a peer uses for its first byte."""
        remote = access & REMOTE_ACCESS
        if span.nbytes and (remote or "local" in rules):
            self.fid = endpoint.register(self, self.address, span.nbytes, access)
            region = abi.fid_mr.from_address(self.fid)
            self.descriptor, self.key = region.mem_desc or 0, region.key

    def hold(self) -> None:
        """An operation that uses this memory has been posted."""
        self.posts += 1

    def release(self) -> None:
        """That operation has completed."""
        self.posts -= 1
        if self.closing:
            self.close()

    def close(self) -> None:
        """End the registration, if any, as soon as no posted operation uses it."""
        self.closing = True
        if self.posts:
            return
        if self.fid and self.endpoint.regions.pop(self.fid, None) is self:
            self.endpoint.close_region(self.fid)
        self.fid = 0


class ReceivePool:
    """The buffers that active messages arrive in: a few large ones, or one for each message."""

    def __init__(self, endpoint: Endpoint, settings: Settings) -> None:
        self.endpoint = endpoint
        self.multiple = "multi_recv" in endpoint.capabilities.features
        self.count = settings.ofi_buffers
        self.size = max(settings.ofi_buffer_size, 2 * endpoint.message_size)
        if not self.multiple:
            self.count *= self.size // endpoint.message_size
            self.size = endpoint.message_size
        self.count = max(1, min(self.count, endpoint.receive_slots // 2))  # tagged ones need room
        self.span = whole_pages(self.count * self.size)
        self.memory = RegisteredMemory(endpoint, self.span, abi.FI_RECV)
        self.contexts = (abi.fi_context2 * self.count)()
        self.first_context = ctypes.addressof(self.contexts)
        self.unposted = list(range(self.count))

    def post(self) -> None:
        """Post the buffers in ``unposted``, as far as there is room. Raises `FabricError`."""
        while self.unposted:
            code = self._post(self.unposted[-1])
            if code == -abi.FI_EAGAIN:
                return
            self.endpoint.library.check("posting a receive", code)
            self.unposted.pop()

    def _post(self, index: int) -> int:
        calls, fid, descriptor = self.endpoint.calls, self.endpoint.fid, self.memory.descriptor
        buffer = (self.memory.address + index * self.size, self.size)
        context = self.first_context + index * CONTEXT_SIZE
        if not self.multiple:
            return int(calls["fi_recv"](fid, *buffer, descriptor, abi.FI_ADDR_UNSPEC, context))
        vector = ctypes.pointer(abi.iovec(*buffer)), ctypes.pointer(c_void_p(descriptor))
        message = abi.fi_msg(*vector, 1, abi.FI_ADDR_UNSPEC, context)
        return int(calls["fi_recvmsg"](fid, byref(message), abi.FI_MULTI_RECV | abi.FI_COMPLETION))


class OfiOperation:
    """An operation for one peer, which ends with a completion."""

    def __init__(self) -> None:
        self.scratch = Span.__new__(Span)
        self.scratch.allocate(CONTEXT_SIZE)
        self.context = address_of(self.scratch)

    def post(self) -> int:
        """Post the operation, and return the provider's result code."""
        return 0


class BounceBuffer(OfiOperation):
    """A reusable buffer for an active message that could not be injected."""

    def __init__(self, endpoint: Endpoint) -> None:
        OfiOperation.__init__(self)
        self.span = whole_pages(MESSAGE_START + endpoint.message_size)
        self.memory = RegisteredMemory(endpoint, self.span, abi.FI_SEND)
        self.span.narrow(self.span, MESSAGE_START, endpoint.message_size)
        self.start = address_of(self.span)
        self.fid = endpoint.fid
        self.send, self.send_data = endpoint.calls["fi_send"], endpoint.calls["fi_senddata"]
        self.nbytes = self.address = 0
        self.immediate: int | None = None

    def post(self) -> int:
        fid, start, nbytes, descriptor = self.fid, self.start, self.nbytes, self.memory.descriptor
        if self.immediate is None:
            return int(self.send(fid, start, nbytes, descriptor, self.address, self.context))
        data = self.immediate
        return int(self.send_data(fid, start, nbytes, descriptor, data, self.address, self.context))


class MemoryOperation(OfiOperation):
    """One libfabric call on the memory in ``held``. ``start`` makes it, given the context."""

    def __init__(self, start: Callable[[int], int], done: Done, *held: RegisteredMemory) -> None:
        OfiOperation.__init__(self)
        self.start = start
        self.done: Done | None = done
        self.held = held
        self.completes_outside_poll = False
        """Whether ``done`` may be called from outside a poll."""
        self.awaits_peer = False
        """True for a receive, which never completes if the peer is gone."""

    def post(self) -> int:
        code = self.start(self.context)
        if code != -abi.FI_EAGAIN:
            for memory in self.held:
                memory.hold()
        return code

    def release(self) -> None:
        """The provider has finished with it, which may be long after `finish`."""
        for memory in self.held:
            memory.release()

    def finish(self, failure: str | None) -> None:
        """Call ``done``, unless that has happened."""
        done, self.done = self.done, None
        if done is not None:
            done(failure)
