"""The receiver's budget for messages that arrive before their receive.

Every byte of it is free, lent to a sender as credit, or held by a waiting message. A sender without
credit sends only the envelope, and the receiver pulls the payload itself while it has budget free.
So credit that lies idle at one sender, which is at most a quarter of the budget, stalls no other.
Past `FREE_OFFERS`, an envelope needs credit too, or it waits in `aiompi.core.backlog`.
"""

from collections import OrderedDict
from typing import Protocol

MESSAGE_OVERHEAD = 512
"""What a waiting message costs beyond its payload."""
LARGEST_WINDOW = 4 << 20
FREE_OFFERS = 64
"""How many envelopes of one sender may wait without credit. Collectives have as many again."""


class Starved(Protocol):
    """A message or a sender that waits for room in the budget."""

    def use_budget(self) -> bool:
        """Take what it needs. False means that there is still no room."""


class Budget:
    """One rank's budget. ``window`` is each peer's credit at the start, and at most."""

    def __init__(self, total: int, peers: int) -> None:
        self.window = min(LARGEST_WINDOW, total // (4 * peers))
        self.free = total - peers * self.window
        self.starved: OrderedDict[Starved, None] = OrderedDict()

    def lend(self, lent: int) -> int:
        """More credit for a sender that has ``lent`` left; 0 unless it is worth a frame."""
        if lent > self.window // 2:
            return 0
        amount = min(self.window - lent, self.free)
        if amount < self.window // 4:
            return 0
        self.free -= amount
        return amount

    def give_back(self, amount: int) -> None:
        """Free a part of the budget, and spend it on those that waited for it, in order."""
        self.free += amount
        while self.starved:
            first = next(iter(self.starved))
            if not first.use_budget():
                break
            self.starved.pop(first, None)
