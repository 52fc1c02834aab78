"""Flow control: the receiver's budget for messages that arrive before their receive.

Every byte of the budget is free, given to a sender as credit, or held by an unexpected message.
A sender without credit sends only an RTS, and the receiver pulls the payload if it has budget free.
So unused credit at one sender stalls no other; together they have at most a quarter of the budget.
After `FREE_RTS` of them, an RTS needs credit too, or it waits in `aiompi.core.backlog`.
"""

from collections import OrderedDict
from typing import Protocol

MESSAGE_OVERHEAD = 512
"""What a waiting message costs beyond its payload."""
LARGEST_WINDOW = 4 << 20
FREE_RTS = 64
"""How many envelopes of one sender may wait without credit. Collectives have as many again."""


class Starved(Protocol):
    """A message or a sender that waits for room in the budget."""

    def use_budget(self) -> bool:
        """Take what it needs. False if there is still no room."""


class Budget:
    """One rank's budget. ``window`` is each peer's credit at the start, and at most."""

    def __init__(self, total: int, peers: int) -> None:
        self.window = min(LARGEST_WINDOW, total // (4 * peers))
        self.free = total - peers * self.window
        self.starved: OrderedDict[Starved, None] = OrderedDict()

    def grant(self, credit: int) -> int:
        """More credit for a sender that has ``credit`` left, or 0 if too little for a frame."""
        if credit > self.window // 2:
            return 0
        amount = min(self.window - credit, self.free)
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
