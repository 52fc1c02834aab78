"""Which ranks are told that a rank is leaving, has left or has died. No I/O.

A death concerns every rank, because it fails wildcard receives. A leave concerns only the ranks
that have named the one that left, and those ask to *watch* it. So that no rank has to ask before
then, every rank is told of the session's first leave.
"""

from collections.abc import Callable, Iterable
from typing import Any

from aiompi._util.framing import FramingError
from aiompi.bootstrap.base import RankExit
from aiompi.bootstrap.launcher import encode_control


class ExitNotices:
    """The notices of one session, for the ranks that one process serves."""

    def __init__(self, ranks: Iterable[int], notify: Callable[[int, list[RankExit]], None]) -> None:
        self._inside = set(ranks)
        self._notify = notify
        self._exits: dict[int, RankExit] = {}
        self._watchers: dict[int, dict[int, None]] = {}
        self._states_told_to_all: set[str] = set()

    def watch(self, watcher: int, ranks: Iterable[int]) -> list[RankExit]:
        """Return what is known of ``ranks`` now. ``watcher`` is notified of what comes later."""
        known = []
        for rank in ranks:
            if (latest := self._exits.get(rank)) is not None:
                known.append(latest)
            if latest is None or latest.state == "leaving":
                self._watchers.setdefault(rank, {})[watcher] = None
        return known

    def publish(self, exits: Iterable[RankExit]) -> None:
        """Send one notice to each rank that any of ``exits`` concerns."""
        due: dict[int, list[RankExit]] = {}
        for each in exits:
            self._exits[each.rank] = each
            concerned: Iterable[int]
            if each.state == "leaving":
                concerned = self._watchers.get(each.rank, ())
            else:
                self._inside.discard(each.rank)
                concerned = self._watchers.pop(each.rank, ())
            if each.state == "died" or each.state not in self._states_told_to_all:
                self._states_told_to_all.add(each.state)
                concerned = self._inside
            for rank in concerned:
                due.setdefault(rank, []).append(each)
        for rank, its_exits in due.items():
            if rank in self._inside:
                self._notify(rank, its_exits)


class NoticeServer:
    """Serves `ExitNotices` over the ranks' control channels, to which ``send`` writes.

    ``ranks`` are those that this process serves, of a job of ``size``.
    """

    def __init__(self, ranks: Iterable[int], size: int, send: Callable[[int, bytes], None]) -> None:
        self.session = 0
        self._ranks, self._size = ranks, size
        self._send = send
        self._notices = ExitNotices((), self._notify)

    def begin_session(self) -> None:
        """All ranks have entered the next session."""
        self.session += 1
        self._notices = ExitNotices(self._ranks, self._notify)

    def publish(self, exits: Iterable[RankExit]) -> None:
        """See `ExitNotices.publish`."""
        self._notices.publish(exits)

    def on_watch(self, rank: int, message: dict[str, Any]) -> None:
        """Answer a ``watch`` message. Raises `FramingError` if it is malformed."""
        match message:
            case {"session": int(session), "ranks": list(ranks)} if len(
                ranks
            ) <= self._size and all(type(each) is int and 0 <= each < self._size for each in ranks):
                known = self._notices.watch(rank, ranks) if session == self.session else []
                self._notify(rank, known, True)
            case _:
                raise FramingError("a malformed 'watch' message")

    def _notify(self, rank: int, exits: list[RankExit], answer: bool = False) -> None:
        self._send(rank, encode_control("exits", session=self.session, exits=exits, answer=answer))
