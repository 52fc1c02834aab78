"""The netmod (network module, or net-module) function table, and the callbacks into the core.

It follows MPICH's nemesis channel: `Transport` corresponds to ``MPID_nem_netmod_funcs_t``, and
`Connection` to the netmod's part of a virtual connection (vc).

A frame is a header of `HEADER_SIZE` opaque bytes and a payload. A vc carries one peer's frames,
reliably and in order. No method may block. A transport calls its `Link` only from `Transport.poll`
or from a `Host.call_later` callback, so the core is never re-entered while it sends.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from aiompi.config import Settings
from aiompi.errors import UnsupportedError
from aiompi.leaf.memory import Span
from aiompi.transports.remote import Region, RemoteRegion

WIRE_VERSION = 3
HEADER_SIZE = 56
WHOLE_FRAME = 64 * 1024
"""A payload of at most this many bytes is delivered in one piece."""

POLL_IN = 1
POLL_OUT = 2
POLL_CONTROL = 4
"""Also do the rare work that costs a system call: accepts, handshakes and disconnects."""

SLICE_WAIT = 1.0
"""The longest time, in seconds, that `stop_copies` waits."""

Card = dict[str, Any]
"""A business card: how to reach a rank over one transport, in types that msgpack supports."""


class PeerId(NamedTuple):
    """Identifies a rank, also among the ranks of other jobs."""

    job: int
    rank: int


class Host(ABC):
    """The local rank, as its transports see it.

    Attributes:
        identity: This rank.
        size: The number of ranks in its job.
        settings: Its ``AIOMPI_*`` settings.
    """

    identity: PeerId
    size: int
    settings: Settings

    @abstractmethod
    def secret(self) -> bytes:
        """The job's secret. It is not available during `Transport.init`."""

    def secret_with(self, peer: PeerId) -> bytes:
        """The secret that a connection with ``peer`` must prove. Another job's peer has its own."""
        return self.secret()

    def identities(self, peer: PeerId) -> tuple[PeerId, PeerId]:
        """The identities of this end and of the other in a connection with ``peer``."""
        return self.identity, peer

    @abstractmethod
    def link(self, peer: PeerId, transport: "Transport") -> "Link | None":
        """The link for an authenticated peer that has connected to us, or None to refuse it."""

    @abstractmethod
    def call_later(self, delay: float, callback: Callable[[], None]) -> None:
        """Run ``callback`` from a poll, no sooner than ``delay`` seconds from now."""


class Link:
    """The core's end of a vc: the callbacks of a transport. This base class ignores them all.

    Attributes:
        identity: The peer.
        card: The peer's business card for this transport.
    """

    identity: PeerId
    card: Card
    vc: "Connection | None"
    """Set by `Transport.vc_init`."""

    def opened(self) -> None:
        """Frames can now be sent."""

    def writable(self) -> None:
        """There may now be room for the frame that `Transport.send` refused."""

    def deliver(self, header: Span, payload: Span, offset: int, nbytes: int) -> bool:
        """Receive a frame, or the next piece of one longer than `WHOLE_FRAME`.

        The core copies what it needs before it returns.

        Args:
            header: Starts with the frame's header.
            payload: Holds the payload.
            offset: Where the payload starts in ``payload``.
            nbytes: The length of the payload, or of this piece.

        Returns:
            True if the caller of `Transport.poll` has what it waits for, so that the poll may stop
            early.
        """
        return False

    def landing(self, header: Span, nbytes: int) -> memoryview | None:
        """The destination of the next piece of a long frame, so that it can be read in place.

        Args:
            header: The frame's header.
            nbytes: The number of payload bytes that remain.

        Returns:
            A view that is valid until this poll returns; call `landed` after writing to it. None
            means that the piece must be passed to `deliver`.
        """
        return None

    def landed(self, header: Span, nbytes: int) -> None:
        """The transport has written the first ``nbytes`` of the view from the last `landing`."""

    def closed(self, reason: str) -> None:
        """The vc has ended, and every frame that arrived was delivered."""


class Connection:
    """A virtual connection (vc). A transport subclasses it to keep its own state.

    Attributes:
        link: The core's end.
        open: True while frames can be sent. The transport sets it.
        partly_sent: True if `Transport.send` took only a part of the last frame.
    """

    payload: Span | None
    payload_offset: int

    def __init__(self, link: Link) -> None:
        self.link = link
        self.open = False
        self.partly_sent = False
        link.vc = self


class DirectCopy:
    """One end of a transfer that copies directly between two processes' buffers, in slices."""

    handle: int
    """A positive number that identifies the transfer to the receiver's `Transport.accept_copy`."""

    def aim(self, span: Span) -> None:
        """Use ``span`` as this end's buffer for the slices that start from now on."""

    def pause(self) -> None:
        """Start no slice until the next `aim`."""

    def in_flight(self) -> bool:
        """Whether the peer may still be using the buffer from before the last `aim` or `pause`."""
        return False

    def step(self) -> bool:
        """Copy one slice if this end can. Return True if it did any work."""
        return False

    def copied(self) -> int:
        """The number of bytes copied, or -1 after a failure. With none in flight, a prefix."""
        return -1

    def notify(self, callback: Callable[[], None]) -> bool:
        """Return True if the receiving end needs no `step`; call back when it is done or failed."""
        return False

    def has_begun(self) -> bool:
        """Whether either end has started a slice."""
        return False

    def is_exchange(self) -> bool:
        """At the receiving end: whether the sender has about as much to copy from this process."""
        return False

    def is_slow(self) -> bool:
        """Asked once, at the receiving end: whether frames would probably be faster."""
        return False

    def start_timer(self) -> Callable[[], None] | None:
        """After `is_slow`: what to call once the payload has arrived in either way, if anything."""
        return None

    def decline(self) -> None:
        """At the sending end, after `is_slow`: make the transfer fail, unless it has begun."""

    def release(self) -> None:
        """End the transfer at this end. The sender calls it only after the receiver has."""


def stop_copies(copies: Iterable[DirectCopy | None]) -> None:
    """Pause direct copies, and wait briefly for the slices that a peer has begun."""
    deadline = time.monotonic() + SLICE_WAIT
    for copy in copies:
        if copy is not None:
            copy.pause()
            while copy.in_flight() and time.monotonic() < deadline:
                time.sleep(0)


class Transport:
    """The netmod function table. A subclass overrides what it needs; each method has a default.

    A transport must authenticate its peers with `Host.secret_with`.
    `aiompi.transports.sockets.SocketTransport` does that for stream sockets.

    Attributes:
        name: The name by which it was selected.
        host: The local rank. `init` sets it.
        max_payload: The longest payload that `send` takes.
        copies_directly: True if `offer_copy` and `accept_copy` are implemented.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.max_payload = WHOLE_FRAME
        self.copies_directly = False
        self.shares_memory = False
        """True if both ends can work on a direct copy, and frames cost no system call."""
        self.resting = False
        """While true, `poll` is called only with ``POLL_CONTROL``."""

    def preparation(self, settings: Settings) -> Callable[[], object] | None:
        """Optional: a function with slow work, to run in a thread before `init`.

        The function may raise the same errors as `init`.
        """
        return None

    def init(self, host: Host, restart: bool) -> None:
        """Acquire resources, and start to accept connections.

        Args:
            host: The local rank.
            restart: True if this call follows `ckpt_shutdown`.

        Raises:
            OSError: The transport cannot run on this host.
        """
        self.host = host

    def finalize(self) -> None:
        """Release every resource at once, without calling any link."""

    def ckpt_shutdown(self) -> None:
        """Release every resource for a checkpoint, so that `init` can be called again."""
        self.finalize()

    def get_business_card(self) -> Card:
        """The business card that a peer needs in order to reach this rank."""
        return {}

    def reaches(self, card: Card) -> bool:
        """Whether the owner of ``card`` can be reached. Both ends must give the same answer."""
        return False

    def vc_init(self, link: Link) -> Connection:
        """Start to connect to the peer at ``link.card``, and return the new vc.

        `Link.opened` or `Link.closed` follows. Both ends may start to connect at the same time.
        """
        raise UnsupportedError(f"transport {self.name!r} makes no connections")

    def connect_to_root(self, link: Link) -> Connection:
        """As `vc_init`, for a peer whose card came from outside this job's exchange."""
        return self.vc_init(link)

    def vc_terminate(self, vc: Connection) -> None:
        """Close a vc gracefully. `Link.closed` follows once no sent frame can be lost.

        If the vc is not open yet, only stop retrying; an attempt in progress may still succeed.
        """

    def vc_destroy(self, vc: Connection) -> None:
        """Close a vc at once. Its link is not called again."""

    def send(self, vc: Connection, header: Span, payload: Span, offset: int, nbytes: int) -> bool:
        """Send one frame, without keeping a reference to its memory.

        Args:
            vc: An open vc.
            header: Starts with the `HEADER_SIZE` bytes of the header.
            payload: Holds the payload.
            offset: Where the payload starts in ``payload``.
            nbytes: The length of the payload, at most ``max_payload``.

        Returns:
            True if the frame was taken, and needs nothing more from this process (on libfabric it
            still needs polls). False if there is no room; `Link.writable` then follows. If only a
            part was taken, set ``vc.partly_sent`` and return False: the same frame is passed next.
        """
        return False

    def poll(self, what: int) -> bool:
        """Do a bounded amount of work, and pass the frames that have arrived to `Link.deliver`.

        Args:
            what: A combination of `POLL_IN`, `POLL_OUT` and `POLL_CONTROL`.

        Returns:
            True if there was any work.
        """
        return False

    def peek(self, vc: Connection, header: Span, tries: int) -> int:
        """Optional, with ``shares_memory``: read the next frame of a vc in place, outside a poll.

        It copies the header into ``header``, and sets ``vc.payload`` and ``vc.payload_offset``.
        Unless `pop` follows, a later poll delivers the frame as usual.

        Returns:
            The length of the payload, or -1 if there is no frame after ``tries`` looks.
        """
        return -1

    def pop(self, vc: Connection) -> bool:
        """Remove the frame that `peek` has just found. True if the peer has more room now."""
        return False

    def fileno(self) -> int | None:
        """A descriptor that, after `arm`, becomes readable when `poll` has work; or None.

        No timer covers for a lost wake-up.
        """
        return None

    def arm(self) -> bool:
        """Prepare to sleep on `fileno`. Return False if there is work already."""
        return True

    def disarm(self) -> None:
        """The rank is polling again, and needs no wake-up."""

    def offer_copy(self, vc: Connection, source: Span) -> DirectCopy | None:
        """Optional: the sending end of a direct copy of ``source``, or None to use frames."""
        return None

    def accept_copy(self, vc: Connection, handle: int, nbytes: int) -> DirectCopy | None:
        """Optional: the receiving end of the direct copy ``handle``, or None to use frames."""
        return None

    def expose(self, memory: Span) -> Region | None:
        """Optional: let peers access ``memory`` by RMA. None means that they must use frames."""
        return None

    def reach(self, vc: Connection, key: bytes) -> RemoteRegion | None:
        """Optional: the region that the peer of an open vc exposed under ``key``."""
        return None

    def atomic_limit(self, element: str, op: str) -> int:
        """Optional: the most elements of one `RemoteRegion.update`; 0 if it can't be done.

        ``element`` is a numpy dtype's name. ``op`` is a predefined operation's name, such as
        ``SUM``, ``REPLACE`` or ``NO_OP``, or ``COMPARE_AND_SWAP``.
        """
        return 0
