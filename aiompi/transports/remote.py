"""The optional RMA interface of a transport: access to a peer's memory without the peer's core.

Nothing here blocks. When a transfer is complete at both ends, its ``done`` is called once, from
`Transport.poll`. Transfers may complete in any order.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

from aiompi.leaf.memory import Span

Done = Callable[[str | None], None]
"""A completion callback. Its argument is None, or the reason why the transfer failed."""


class Region(ABC):
    """Memory of this process that peers may access."""

    key: bytes
    """What a peer needs for `Transport.reach`."""

    @abstractmethod
    def close(self) -> None:
        """End all access by peers."""


class RemoteRegion(ABC):
    """A peer's `Region`. Offsets count from its start, and the caller has checked them."""

    shortest = 0
    """Shorter writes and reads are faster as frames, which the peer's core serves."""

    @abstractmethod
    def write(self, offset: int, source: Span, done: Done) -> None:
        """Copy all of ``source`` to ``offset``. ``source`` is in use until ``done`` is called."""

    @abstractmethod
    def read(self, offset: int, result: Span, done: Done) -> None:
        """Fill ``result`` from ``offset``. ``result`` is in use until ``done`` is called."""

    @abstractmethod
    def update(
        self,
        offset: int,
        element: str,
        op: str,
        operand: Span,
        compare: Span | None,
        result: Span | None,
        done: Done,
    ) -> None:
        """Apply an operation atomically to each element at ``offset``.

        Args:
            offset: The position of the first element, in bytes.
            element: The name of a numpy dtype.
            op: The name of an operation, as for `Transport.atomic_limit`.
            operand: One value for each element; at most `Transport.atomic_limit` of them.
            compare: The values to compare with, for ``COMPARE_AND_SWAP`` only.
            result: If given, it receives the previous values.
            done: Called on completion.
        """
