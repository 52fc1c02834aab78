"""Flow control: the receiver's budget for messages that arrive before their receive.

Every byte of the budget is free, given to a sender as credit, or held by an unexpected message.
A sender without credit sends only an RTS, and the receiver pulls the payload if it has budget free.
So unused credit at one sender stalls no other. After `FREE_RTS` of them, an RTS needs credit too,
or it waits in `aiompi.core.backlog`.

A sender's *window* is the most credit that it has. At the start a quarter of the budget is divided
among all ranks. In a large job that is little or nothing, and the `CreditPool` lends a second
quarter to those that send.
"""

from collections import OrderedDict
from itertools import islice
from typing import Protocol

MESSAGE_OVERHEAD = 512
"""What a waiting message costs beyond its payload."""
LARGEST_WINDOW = 4 << 20
FREE_RTS = 64
"""How many envelopes of one sender may wait without credit. Collectives have as many again."""
FULL_WINDOWS = 32
"""The pool has room for this many windows of the largest size. A smaller job needs no pool."""
RECALL_INTERVAL, RECALLS = 0.1, 64
"""The least time between two rounds of recalls, and the most senders that one round asks."""

GRANT, RECALL, RETURN = range(3)
"""The tokens of a CREDIT frame. Its value is what the sender gains, may keep, or gives back."""


class Starved(Protocol):
    """A message or a sender that waits for room in the budget."""

    def use_budget(self) -> bool:
        """Take what it needs. False if there is still no room."""


class Borrower(Protocol):
    """A sender, as its receiver knows it: `aiompi.core.message.Inbound`."""

    window: int

    def recall_credit(self) -> None:
        """Ask it for the credit that it holds beyond its first window."""


class CreditPool:
    """Widens the windows of the peers that send, by ``size`` bytes in all."""

    def __init__(self, size: int, first_window: int) -> None:
        self.size = self.spare = size
        self.first_window = first_window
        self.largest_window = min(LARGEST_WINDOW, size // FULL_WINDOWS)
        self.borrowers: OrderedDict[Borrower, None] = OrderedDict()
        """In the order in which they last needed credit."""
        self.next_recall = float("-inf")

    def widen(self, sender: Borrower, wanted: int, now: float) -> None:
        """Bring a window nearer to ``wanted``. If the pool is short, recall others' credit."""
        self.borrowers.pop(sender, None)
        wanted = min(wanted, self.largest_window)
        fair = self.first_window + self.size // (len(self.borrowers) + 1)
        self.resize(sender, max(sender.window, min(wanted, fair, sender.window + self.spare)))
        if sender.window < wanted and now >= self.next_recall:
            self.next_recall = now + RECALL_INTERVAL
            self._recall(sender)

    def resize(self, sender: Borrower, window: int) -> None:
        """Set a window, to no less than the first."""
        window = max(window, self.first_window)
        self.spare -= window - sender.window
        sender.window = window
        if window > self.first_window:
            self.borrowers[sender] = None
        else:
            self.borrowers.pop(sender, None)

    def _recall(self, needy: Borrower) -> None:
        """Ask for a quarter of the pool, from those that have needed no credit for longest."""
        asked = 0
        for sender in list(islice(self.borrowers, RECALLS)):
            if sender is not needy and asked < self.size // 4:
                asked += sender.window - self.first_window
                self.borrowers.pop(sender, None)  # a busy one may not answer for long
                sender.recall_credit()


class Budget:
    """One rank's budget. ``window`` is each peer's at the start."""

    def __init__(self, total: int, peers: int) -> None:
        self.window = min(LARGEST_WINDOW, total // (4 * peers))
        self.free = total - peers * self.window
        self.starved: OrderedDict[Starved, None] = OrderedDict()
        pool = CreditPool(total // 4, self.window)
        self.pool = pool if pool.largest_window > self.window else None

    def grant(self, credit: int, window: int) -> int:
        """More credit for a sender that has ``credit`` left, or 0 if too little for a frame."""
        amount = min(window - credit, self.free)
        if amount < window // 4:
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
