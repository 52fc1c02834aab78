"""An optional capability: reaching a peer's memory without frames and without the peer's core.

Nothing here blocks. Each transfer ends with one call of its ``done``, from `Transport.poll`, once
it is complete at both ends. Transfers are not ordered among themselves.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

from aiompi.leaf.memory import Span

Done = Callable[[str | None], None]
"""Is given None, or why the transfer failed."""


class Region(ABC):
    """Memory of this process that peers may reach."""

    key: bytes
    """What a peer needs for `Transport.reach`."""

    @abstractmethod
    def close(self) -> None:
        """Let no peer reach it any more."""


class RemoteRegion(ABC):
    """A peer's `Region`. Offsets count from its start, and the caller has checked them."""

    @abstractmethod
    def write(self, offset: int, source: Span, done: Done) -> None:
        """Copy all of ``source`` there. It is in use until ``done``."""

    @abstractmethod
    def read(self, offset: int, result: Span, done: Done) -> None:
        """Fill ``result`` from there. It is in use until ``done``."""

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
        """Apply ``op`` atomically to each element, within `Transport.atomic_limit`.

        ``result`` gets the values from before, and ``compare`` is for ``COMPARE_AND_SWAP`` alone.
        """
