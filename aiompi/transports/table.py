"""The function table of a transport, and what a transport may call in return.

A frame is `HEADER_SIZE` opaque bytes and a payload. A virtual connection (vc) carries one peer's
frames, reliably and in order. Nothing here may block, and a transport calls its `Link` only from
`Transport.poll`, so the core is never re-entered while it sends.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from aiompi.config import Settings
from aiompi.errors import UnsupportedError
from aiompi.leaf.memory import Span
from aiompi.transports.remote import Region, RemoteRegion

WIRE_VERSION = 2
HEADER_SIZE = 56
WHOLE_FRAME = 64 * 1024
"""A payload up to this long is delivered in one piece."""

POLL_IN = 1
POLL_OUT = 2
POLL_CONTROL = 4
"""Also do the rare work that costs a system call: listeners, handshakes, hang-ups."""

SLICE_WAIT = 1.0
"""The longest time, in seconds, that `stop_copies` waits."""

Card = dict[str, Any]
"""How to reach a rank over one transport, in types that msgpack carries."""


class PeerId(NamedTuple):
    """A rank, named so that it stays distinct from the ranks of other jobs."""

    job: int
    rank: int


class Host(ABC):
    """The rank that a transport serves."""

    identity: PeerId
    size: int
    settings: Settings

    @abstractmethod
    def secret(self) -> bytes:
        """What a connection must prove that it knows. Not available during `Transport.init`."""

    def secret_with(self, peer: PeerId) -> bytes:
        """What a connection with ``peer`` must prove: for one of another job it is not `secret`."""
        return self.secret()

    @abstractmethod
    def link(self, peer: PeerId, transport: "Transport") -> "Link | None":
        """The link for an authenticated peer that calls in, or None to turn it away."""

    @abstractmethod
    def call_later(self, delay: float, callback: Callable[[], None]) -> None:
        """Run ``callback`` from a poll, no sooner than ``delay`` seconds from now."""


class Link:
    """The core's end of a vc. This base class ignores everything."""

    identity: PeerId
    card: Card
    vc: "Connection | None"
    """Set by `Transport.vc_init`."""

    def opened(self) -> None:
        """Frames can now be sent."""

    def writable(self) -> None:
        """A refused frame may now find room."""

    def deliver(self, header: Span, payload: Span, offset: int, nbytes: int) -> bool:
        """Take a frame, or the next piece of one longer than `WHOLE_FRAME`. It is copied now.

        True is a hint that the caller of `poll` has what it waits for, so the rest can wait too.
        """
        return False

    def landing(self, header: Span, nbytes: int) -> memoryview | None:
        """Where the next piece of a long frame belongs; None means `deliver` it.

        The view is good only until this poll returns. Report what was put there with `landed`.
        """
        return None

    def landed(self, header: Span, nbytes: int) -> None:
        """The first ``nbytes`` of the last `landing` have been filled."""

    def closed(self, reason: str) -> None:
        """The vc has ended, and every frame that arrived was delivered."""


class Connection:
    """A vc. A transport subclasses it to keep its own state."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.open = False
        self.partly_sent = False
        link.vc = self


class DirectCopy:
    """One end of a transfer that goes straight between two processes' buffers, in slices."""

    handle: int
    """Names the transfer to the receiver's `Transport.accept_copy`; above zero."""

    def aim(self, span: Span) -> None:
        """Use ``span`` for the slices that start from now on."""

    def pause(self) -> None:
        """Let no slice start until the next `aim`."""

    def in_flight(self) -> bool:
        """Whether the peer may still be copying a slice of the memory that we last turned from."""
        return False

    def step(self) -> bool:
        """Copy one slice, if there is one that this end can take."""
        return False

    def copied(self) -> int:
        """The bytes copied, which are a prefix when none is in flight; -1 after a failed copy."""
        return -1

    def notify(self, callback: Callable[[], None]) -> bool:
        """If the receiving end needs no `step`: say so, and call back once it is done or failed."""
        return False

    def release(self) -> None:
        """End the transfer here. The sender calls it only after the receiver has."""


def stop_copies(copies: Iterable[DirectCopy | None]) -> None:
    """Pause direct copies, and wait briefly for the slices that a peer has begun."""
    deadline = time.monotonic() + SLICE_WAIT
    for copy in copies:
        if copy is not None:
            copy.pause()
            while copy.in_flight() and time.monotonic() < deadline:
                time.sleep(0)


class Transport:
    """The table. A subclass overrides what it needs; each method here is a working default."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.max_payload = WHOLE_FRAME
        self.copies_directly = False
        self.shares_memory = False
        """Whether both ends can work on a direct copy, and frames cost no system call."""
        self.resting = False
        """While true, `poll` is called only with ``POLL_CONTROL``."""

    def preparation(self, settings: Settings) -> Callable[[], object] | None:
        """Slow work to do in a thread before `init`, which may raise what `init` does."""
        return None

    def init(self, host: Host, restart: bool) -> None:
        """Get ready to be called, or raise OSError. ``restart`` follows `ckpt_shutdown`."""
        self.host = host

    def finalize(self) -> None:
        """Give back every resource, at once. No link is called."""

    def ckpt_shutdown(self) -> None:
        """Give back every resource, such that `init` can be called again."""
        self.finalize()

    def get_business_card(self) -> Card:
        """What a peer needs in order to reach this rank."""
        return {}

    def reaches(self, card: Card) -> bool:
        """Whether the owner of ``card`` can be reached. Both ends must give the same answer."""
        return False

    def vc_init(self, link: Link) -> Connection:
        """Start to connect to ``link.card``. `Link.opened` or `Link.closed` follows.

        Both ends may do so at once.
        """
        raise UnsupportedError(f"transport {self.name!r} makes no connections")

    def connect_to_root(self, link: Link) -> Connection:
        """As `vc_init`, for a peer whose card came from outside this job's exchange."""
        return self.vc_init(link)

    def vc_terminate(self, vc: Connection) -> None:
        """End a vc in good order: `Link.closed` follows once no frame that was sent can be lost.

        On a vc that is not open yet, only stop trying again; an attempt under way may still open.
        """

    def vc_destroy(self, vc: Connection) -> None:
        """End a vc at once. Its link is not called again."""

    def send(self, vc: Connection, header: Span, payload: Span, offset: int, nbytes: int) -> bool:
        """Take a frame of at most `max_payload` bytes on an open vc, keeping no reference to it.

        True means that it needs nothing more from this process, but for polls on libfabric.
        After False, `Link.writable` follows. If a part was taken, set ``vc.partly_sent``: the same
        frame is then offered next.
        """
        return False

    def poll(self, what: int) -> bool:
        """Do a bounded amount of the work named by the ``POLL_*`` bits; say if there was any."""
        return False

    def fileno(self) -> int | None:
        """A descriptor that, after `arm`, becomes readable when `poll` has work."""
        return None

    def arm(self) -> bool:
        """Prepare to sleep on `fileno`. False means that there is work already."""
        return True

    def disarm(self) -> None:
        """The rank is polling again, and needs no waking."""

    def offer_copy(self, vc: Connection, source: Span) -> DirectCopy | None:
        """Optional: let the peer take ``source`` without frames."""
        return None

    def accept_copy(self, vc: Connection, handle: int, nbytes: int) -> DirectCopy | None:
        """Optional: the receiving end of an offer, or None to have the payload sent in frames."""
        return None

    def expose(self, memory: Span) -> Region | None:
        """Optional: let peers reach ``memory``."""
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
