"""The "self" transport: a rank's frames to itself, through a bounded queue."""

from collections import deque

from aiompi.leaf.memory import Span
from aiompi.transports.table import HEADER_SIZE, Card, Connection, Host, Link, Transport


class SelfTransport(Transport):
    """It needs no descriptor: only this rank's own calls make work, and they wake the engine."""

    def init(self, host: Host, restart: bool) -> None:
        super().init(host, restart)
        self.frames: deque[Span] = deque()
        self.room = host.settings.ring_size
        self.vc: Connection | None = None
        self.refused = False
        self.terminating = False
        self.resting = True

    def finalize(self) -> None:
        self.vc = None
        self.frames.clear()

    def get_business_card(self) -> Card:
        return {"identity": list(self.host.identity)}

    def reaches(self, card: Card) -> bool:
        return card == self.get_business_card()

    def vc_init(self, link: Link) -> Connection:
        self.vc = Connection(link)
        self.resting = False
        return self.vc

    def vc_terminate(self, vc: Connection) -> None:
        self.terminating = True

    def vc_destroy(self, vc: Connection) -> None:
        vc.open = False
        self.finalize()

    def send(self, vc: Connection, header: Span, payload: Span, offset: int, nbytes: int) -> bool:
        if self.room <= 0:
            self.refused = True
            return False
        frame = Span()
        frame.allocate(HEADER_SIZE + nbytes)
        frame.write(0, header, 0, HEADER_SIZE)
        frame.write(HEADER_SIZE, payload, offset, nbytes)
        self.frames.append(frame)
        self.room -= frame.nbytes
        return True

    def poll(self, what: int) -> bool:
        vc = self.vc
        if vc is None or self.arm():
            return False
        if not vc.open:
            vc.open = True
            vc.link.opened()
        while self.frames:
            frame = self.frames.popleft()
            vc.link.deliver(frame, frame, HEADER_SIZE, frame.nbytes - HEADER_SIZE)
            self.room += frame.nbytes
            if frame.nbytes > HEADER_SIZE + 4096:
                break  # its delivery may have queued the next slice, and so on without end
        if not vc.open:
            return True
        if self.refused:
            self.refused = False
            vc.link.writable()
        if self.terminating and not self.frames:
            self.vc_destroy(vc)
            vc.link.closed("closed")
        return True

    def arm(self) -> bool:
        return self.vc is None or (self.vc.open and not self.frames and not self.terminating)
