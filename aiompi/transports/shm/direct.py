"""Single-copy transfers: both processes copy, claiming slices through a shared word.

A transfer lives in a slot of shared memory that holds each end's address. An end makes its own
``turn`` odd, reads the other's address, copies one slice, and makes ``turn`` even again. So an end
that has changed its address knows, from the other's ``turn``, when the old one is out of use, and
neither finishing nor cancelling needs the other's event loop.
"""

from aiompi.config import Settings
from aiompi.leaf.memory import Span
from aiompi.leaf.shared import Word, address, copy_across
from aiompi.transports.table import DirectCopy

SLOT_SIZE = 64
SLOT_COUNT = 64
SLOTS_SIZE = SLOT_SIZE * SLOT_COUNT
SMALLEST_SLICE = 64 * 1024
FAILED = -(1 << 62)
"""Added to ``done`` by an end whose copy failed, so that the count can never be reached."""


class Slot:
    """The shared words of one transfer. Pairs are indexed by "is the sender"."""

    def __init__(self, memory: Span, index: int) -> None:
        self.index = index
        self.words = [Word(memory, index * SLOT_SIZE + 8 * word) for word in range(6)]
        self.claimed, self.done = self.words[:2]
        self.addresses, self.turns = self.words[2:4], self.words[4:]


class Slots:
    """The slots of one pair. A sender owns those of its own direction."""

    def __init__(self, outward: Span, inward: Span, pid: int, settings: Settings) -> None:
        self.outward, self.inward = outward, inward
        self.pid = pid
        self.slice_size = settings.slice_size
        self.enabled = settings.single_copy
        # Indexed by "is the sender". The first real copy is the test of whether it is allowed.
        self.can_copy = [self.enabled and pid > 0] * 2
        self.free: list[Slot] = []
        self.made = 0
        self.theirs: dict[int, Slot] = {}

    def offer(self, source: Span) -> DirectCopy | None:
        """Start a transfer, if a slot is free."""
        if not self.enabled or (not self.free and self.made == SLOT_COUNT):
            return None
        if not self.free:
            self.free.append(Slot(self.outward, self.made))
            self.made += 1
        slot = self.free.pop()
        for word in slot.words:
            word.exchange(0)
        copy = SlotCopy(self, slot, source.nbytes, True)
        copy.aim(source)
        return copy

    def accept(self, handle: int, nbytes: int) -> DirectCopy | None:
        """Join the peer's transfer, if this process can read the peer's memory."""
        if not (self.can_copy[False] and 0 < handle <= SLOT_COUNT):
            return None
        if handle not in self.theirs:
            self.theirs[handle] = Slot(self.inward, handle - 1)
        return SlotCopy(self, self.theirs[handle], nbytes, False)


class SlotCopy(DirectCopy):
    """One end of a transfer."""

    def __init__(self, slots: Slots, slot: Slot, nbytes: int, sender: bool) -> None:
        self.handle = slot.index + 1
        self.slots, self.slot = slots, slot
        self.nbytes = nbytes
        self.sender = sender
        self.span: Span | None = None
        self.turn_at_change = 0
        # Small enough that a short message is shared between the two ends too.
        self.slice_size = min(slots.slice_size, max(SMALLEST_SLICE, -(-nbytes // 4)))

    def aim(self, span: Span) -> None:
        self._publish(span)

    def pause(self) -> None:
        self._publish(None)

    def _publish(self, span: Span | None) -> None:
        self.span = span
        self.slot.addresses[self.sender].exchange(0 if span is None else address(span))
        self.turn_at_change = self.slot.turns[not self.sender].load()

    def in_flight(self) -> bool:
        turn = self.turn_at_change
        return turn % 2 == 1 and self.slot.turns[not self.sender].load() == turn

    def step(self) -> bool:
        slot, sender = self.slot, self.sender
        if self.span is None or not self.slots.can_copy[sender]:
            return False
        if slot.claimed.load() >= self.nbytes:
            return False
        slot.turns[sender].add(1)
        try:
            there = slot.addresses[not sender].load()
            offset = slot.claimed.add(self.slice_size) if there else self.nbytes
            nbytes = min(self.slice_size, self.nbytes - offset)
            if nbytes > 0:
                copy_across(self.slots.pid, self.span, there, offset, nbytes, sender)
                slot.done.add(nbytes)
            return nbytes > 0
        except OSError:
            self.slots.can_copy[sender] = False
            slot.done.add(FAILED)
            return True
        finally:
            slot.turns[sender].add(1)

    def copied(self) -> int:
        return max(-1, self.slot.done.load())

    def release(self) -> None:
        self.span = None
        if self.sender:
            self.slots.free.append(self.slot)
