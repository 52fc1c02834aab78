"""The order in which concurrent scatters change one array.

Were it left to the order of arrival, sums would vary from run to run, and replicas would differ.
Scatters with one tag take effect as they were called. Replicas need one order for all tags, and
agree on it by Skeen's algorithm: each proposes a timestamp, the highest counts, and a scatter is
applied once no other on this rank can have a lower one.
"""

import asyncio
from typing import Any

import aiompi as MPI
from aiompi.darray.calls import Tag
from aiompi.darray.slicing import Steps


class Turns:
    """The unfinished scatters into one rank's part. ``replicas`` are the other ranks with it."""

    def __init__(self, rank: int, replicas: set[int]) -> None:
        self.rank, self.replicas = rank, replicas
        self.by_tag: dict[Tag, list[Turn]] = {}
        self.stamped: list[Turn] = []
        self.clock = 0


class Turn:
    """One scatter's place in that order."""

    def __init__(self, turns: Turns, tag: Tag) -> None:
        self.turns, self.tag = turns, tag
        self.started = asyncio.get_running_loop().create_future()
        """Done once it has its requests, or is over."""
        self.begun = self.over = self.agreed = False
        self.exchange: MPI.Request | None = None
        self.request: MPI.Request | None = None
        self.timestamp: list[int] = []
        """A time and the rank that proposed it."""
        turns.by_tag.setdefault(tag, []).append(self)

    def _earlier(self) -> list["Turn"]:
        queue = self.turns.by_tag[self.tag]
        return queue[: queue.index(self)]

    async def begin(self) -> None:
        """Let the tasks of earlier calls start. A call that nobody has started holds up none."""
        self.begun = True
        if not all(each.begun for each in self._earlier()):
            await asyncio.sleep(0)

    def propose(self) -> list[int]:
        """This rank's timestamp, which is later than those of the earlier calls with its tag."""
        turns = self.turns
        for each in *self._earlier(), self:
            if each.begun and not each.timestamp:
                turns.clock += 1
                each.timestamp = [turns.clock, turns.rank]
                turns.stamped.append(each)
        return self.timestamp

    def run(self, exchange: MPI.Request, request: MPI.Request) -> None:
        """``exchange`` moves the values, and ``request`` is the whole scatter."""
        if not self.over:
            self.exchange, self.request = exchange, request
            self.started.set_result(None)

    def wait(self, proposals: dict[int, Any]) -> Steps[None]:
        """Until it is this scatter's turn. ``proposals`` has the timestamps of other ranks."""
        turns = self.turns
        if not turns.replicas:
            for each in reversed(self._earlier()):
                while each.begun and not each.over:
                    yield each.started if each.request is None else each.request
            return
        self.timestamp = max(self.timestamp, *(proposals[rank] for rank in turns.replicas))
        turns.clock, self.agreed = max(turns.clock, self.timestamp[0]), True
        while (first := min(turns.stamped, key=lambda each: each.timestamp)) is not self:
            pending = first.request if first.agreed else first.exchange
            yield first.started if pending is None else pending

    def end(self) -> None:
        if not self.over:
            self.over, self.exchange, self.request = True, None, None
            if not self.started.done():
                self.started.set_result(None)
            if self.timestamp:
                self.turns.stamped.remove(self)
            self.turns.by_tag[self.tag].remove(self)
            if not self.turns.by_tag[self.tag]:
                del self.turns.by_tag[self.tag]

    def end_unless_running(self) -> None:
        if self.request is None:
            self.end()
