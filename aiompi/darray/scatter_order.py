"""The order in which concurrent scatters change one array.

If they were applied as they arrive, sums would vary from run to run, and replicas would differ.
Scatters with one tag take effect in call order. Replicas need one order for all tags, and agree on
it by Skeen's algorithm: each replica proposes a timestamp, the highest is chosen, and a scatter is
applied once no other scatter on this rank can get a lower one.
"""

import asyncio
from typing import Any

import aiompi as MPI
from aiompi.darray.calls import Tag
from aiompi.darray.steps import Steps


class ScatterQueue:
    """The unfinished scatters into one rank's part. ``replicas`` are its other holders."""

    def __init__(self, rank: int, replicas: set[int]) -> None:
        self.rank, self.replicas = rank, replicas
        self.by_tag: dict[Tag, list[PendingScatter]] = {}
        self.stamped: list[PendingScatter] = []
        self.clock = 0


class PendingScatter:
    """One scatter's entry in a `ScatterQueue`."""

    def __init__(self, queue: ScatterQueue, tag: Tag) -> None:
        self.queue, self.tag = queue, tag
        self.started = asyncio.get_running_loop().create_future()
        """Done once it has its requests, or is over."""
        self.begun = self.over = self.agreed = False
        self.exchange: MPI.Request | None = None
        self.request: MPI.Request | None = None
        self.timestamp: list[int] = []
        """A time and the rank that proposed it."""
        queue.by_tag.setdefault(tag, []).append(self)

    def _earlier(self) -> list["PendingScatter"]:
        same_tag = self.queue.by_tag[self.tag]
        return same_tag[: same_tag.index(self)]

    async def begin(self) -> None:
        """Let the tasks of earlier calls start. A call that is not awaited blocks no other."""
        self.begun = True
        if not all(each.begun for each in self._earlier()):
            await asyncio.sleep(0)

    def propose(self) -> list[int]:
        """This rank's timestamp, which is later than those of the earlier calls with its tag."""
        queue = self.queue
        for each in *self._earlier(), self:
            if each.begun and not each.timestamp:
                queue.clock += 1
                each.timestamp = [queue.clock, queue.rank]
                queue.stamped.append(each)
        return self.timestamp

    def set_requests(self, exchange: MPI.Request, request: MPI.Request) -> None:
        """``exchange`` moves the values, and ``request`` is the whole scatter."""
        if not self.over:
            self.exchange, self.request = exchange, request
            self.started.set_result(None)

    def wait(self, proposals: dict[int, Any]) -> Steps[None]:
        """Wait until this scatter may be applied. ``proposals`` has other ranks' timestamps."""
        queue = self.queue
        if not queue.replicas:
            for each in reversed(self._earlier()):
                while each.begun and not each.over:
                    yield each.started if each.request is None else each.request
            return
        self.timestamp = max(self.timestamp, *(proposals[rank] for rank in queue.replicas))
        queue.clock, self.agreed = max(queue.clock, self.timestamp[0]), True
        while (first := min(queue.stamped, key=lambda each: each.timestamp)) is not self:
            pending = first.request if first.agreed else first.exchange
            yield first.started if pending is None else pending

    def end(self) -> None:
        if not self.over:
            self.over, self.exchange, self.request = True, None, None
            if not self.started.done():
                self.started.set_result(None)
            if self.timestamp:
                self.queue.stamped.remove(self)
            self.queue.by_tag[self.tag].remove(self)
            if not self.queue.by_tag[self.tag]:
                del self.queue.by_tag[self.tag]

    def end_unless_running(self) -> None:
        if self.request is None:
            self.end()
