"""Single-copy transfers: both processes copy slices, which they claim through a shared counter.

A transfer has a slot in shared memory that holds each end's buffer address. To copy a slice, an end
makes its own ``turn`` odd, reads the other's address, copies, and makes ``turn`` even again. So an
end that has changed its address can tell from the other's ``turn`` when the old buffer is no longer
in use. Neither finishing nor cancelling needs the other's event loop.

The kernel's copy can be slower than the ring's two. That happens if the sender has just written the
data on a core that shares no cache with the receiver's, and at some alignments of the two buffers.
A process can't look up either, so the receiver times both ways now and then.
"""

from collections.abc import Callable
from functools import partial
from math import inf

from aiompi.config import Settings
from aiompi.leaf import system_clock
from aiompi.leaf.memory import Span
from aiompi.leaf.shared import Word, address, copy_across
from aiompi.transports.table import DirectCopy

SLOT_SIZE = 64
SLOT_COUNT = 64
SLOTS_SIZE = SLOT_SIZE * SLOT_COUNT
SMALLEST_SLICE = 32 * 1024
HUGE_PAGE = 2 << 20
LONG_COPY = 4 * HUGE_PAGE
"""From this size on, a slice ends where a huge page of the receiver's buffer does. If both ends
wrote to one page of new memory, the kernel would clear that page twice."""
FAILED = -(1 << 62)
"""Added to ``done`` by an end whose copy failed, so that the count can never be reached."""
TRIAL = 4
"""The messages that are timed in each way. The best counts, since others may have had to wait."""
SHORTEST_INTERVAL, LONGEST_INTERVAL = 32, 512
"""The messages between two trials. Each trial that confirms the choice makes it longer."""
FRAMES_MARGIN, EXCHANGE_MARGIN = 0.85, 0.6
"""Frames need both ranks' time, so they must take less than this share of a direct copy's.
In an exchange it is less: the sender's own receive waits, which no timer here can see."""
LONGEST_TIMED = 4 << 20
"""A longer message does not stay in a core's cache, and the ring gains nothing."""


class CopyEnd:
    """The shared words of one end of a transfer."""

    def __init__(self, memory: Span, offset: int) -> None:
        self.address, self.turn = Word(memory, offset), Word(memory, offset + 8)


class CopySlot:
    """The shared words of one transfer."""

    def __init__(self, memory: Span, index: int) -> None:
        self.index = index
        start = index * SLOT_SIZE
        self.claimed, self.done = Word(memory, start), Word(memory, start + 8)
        self.sender, self.receiver = CopyEnd(memory, start + 16), CopyEnd(memory, start + 32)


class CopyChoice:
    """Chooses between direct copies and frames, for a pair's incoming messages of similar size."""

    def __init__(self, margin: float) -> None:
        self.margin = margin
        self.frames = False
        self.interval = SHORTEST_INTERVAL
        self.position = 0
        self.best = [inf, inf]
        """Seconds for each byte, by direct copy and by frames."""

    def prefers_frames(self) -> bool:
        """The choice for the next message. A trial takes the other way."""
        if self.position == self.interval + TRIAL:
            frames = self.best[True] < self.margin * self.best[False]
            longer = min(4 * self.interval, LONGEST_INTERVAL)
            self.interval = longer if frames == self.frames else SHORTEST_INTERVAL
            self.frames, self.position, self.best = frames, 0, [inf, inf]
        self.position += 1
        return self.frames != (self.position > self.interval)

    def start_timer(self, nbytes: int) -> Callable[[], None] | None:
        """If that message is to be timed, return what to call once it has arrived."""
        if self.position <= self.interval - TRIAL:
            return None
        frames = self.frames != (self.position > self.interval)
        return partial(self._record, frames, nbytes, system_clock.monotonic())

    def _record(self, frames: bool, nbytes: int, start: float) -> None:
        self.best[frames] = min(self.best[frames], (system_clock.monotonic() - start) / nbytes)


class CopySlots:
    """The slots of one pair. A sender owns those of its own direction."""

    def __init__(self, outgoing: Span, incoming: Span, pid: int, settings: Settings) -> None:
        self.outgoing, self.incoming = outgoing, incoming
        self.pid = pid
        self.slice_size = settings.slice_size
        self.enabled = settings.single_copy
        # Indexed by "is the sender". The first real copy is the test of whether it is allowed.
        self.can_copy = [self.enabled and pid > 0] * 2
        self.free: list[CopySlot] = []
        self.made = 0
        self.theirs: dict[int, CopySlot] = {}
        self.offered = 0
        """The bytes of the outgoing transfers that have not ended."""
        self.choices: dict[int, CopyChoice] = {}
        """By the number of bits in a message's length, which is negated for an exchange."""

    def offer(self, source: Span) -> DirectCopy | None:
        """Start a transfer, if a slot is free."""
        if not self.enabled or (not self.free and self.made == SLOT_COUNT):
            return None
        if not self.free:
            self.free.append(CopySlot(self.outgoing, self.made))
            self.made += 1
        slot = self.free.pop()
        self.offered += source.nbytes
        slot.claimed.exchange(0)
        slot.done.exchange(0)
        slot.receiver.address.exchange(0)
        copy = self._begin(slot, source.nbytes, True)
        copy.aim(source)
        return copy

    def accept(self, handle: int, nbytes: int) -> DirectCopy | None:
        """Join the peer's transfer, if this process can read the peer's memory."""
        if not (self.can_copy[False] and 0 < handle <= SLOT_COUNT):
            return None
        if handle not in self.theirs:
            self.theirs[handle] = CopySlot(self.incoming, handle - 1)
        return self._begin(self.theirs[handle], nbytes, False)

    def _begin(self, slot: CopySlot, nbytes: int, sender: bool) -> "SlotCopy":
        copy = SlotCopy.__new__(SlotCopy)
        copy.setup(self, slot, nbytes, sender)
        return copy


class SlotCopy(DirectCopy):
    """One end of a transfer."""

    def setup(self, slots: CopySlots, slot: CopySlot, nbytes: int, sender: bool) -> None:
        """Used in place of ``__init__``, which is slower to call."""
        self.handle = slot.index + 1
        self.slots, self.slot = slots, slot
        self.nbytes = nbytes
        self.sender = sender
        self.ours = slot.sender if sender else slot.receiver
        self.other = slot.receiver if sender else slot.sender
        self.span: Span | None = None
        self.choice: CopyChoice | None = None
        self.turn_at_change = 0
        self.exchange = not sender and 2 * slots.offered > nbytes
        # Half for each end: the same part of a reused buffer then stays in the same core's cache.
        share = nbytes if self.exchange else max(SMALLEST_SLICE, -(-nbytes // 2))
        self.slice_size = min(slots.slice_size, share)

    def aim(self, span: Span) -> None:
        self._publish(span)

    def pause(self) -> None:
        self._publish(None)

    def _publish(self, span: Span | None) -> None:
        self.span = span
        self.ours.address.exchange(0 if span is None else address(span))
        self.turn_at_change = self.other.turn.load()

    def in_flight(self) -> bool:
        turn = self.turn_at_change
        return turn % 2 == 1 and self.other.turn.load() == turn

    def step(self) -> bool:
        slot, sender = self.slot, self.sender
        if self.span is None or not self.slots.can_copy[sender]:
            return False
        if slot.claimed.load() >= self.nbytes:
            return False
        self.ours.turn.add(1)
        try:
            there = self.other.address.load()
            length = self._next_length(there if sender else address(self.span))
            offset = slot.claimed.add(length) if there else self.nbytes
            nbytes = min(length, self.nbytes - offset)
            if nbytes > 0:
                copy_across(self.slots.pid, self.span, there, offset, nbytes, sender)
                slot.done.add(nbytes)
            return nbytes > 0
        except OSError:
            self.slots.can_copy[sender] = False
            slot.done.add(FAILED)
            return True
        finally:
            self.ours.turn.add(1)

    def _next_length(self, target: int) -> int:
        if self.nbytes < LONG_COPY or self.slice_size < HUGE_PAGE // 4:
            return self.slice_size
        # If the other end claims a slice meanwhile, the next one makes up for it.
        return HUGE_PAGE - (target + self.slot.claimed.load()) % HUGE_PAGE

    def copied(self) -> int:
        return max(-1, self.slot.done.load())

    def has_begun(self) -> bool:
        return self.slot.claimed.load() != 0

    def is_exchange(self) -> bool:
        return self.exchange

    def is_slow(self) -> bool:
        if self.nbytes > LONGEST_TIMED:
            return False
        bits = 0
        while self.nbytes >> bits:
            bits += 1
        key = -bits if self.exchange else bits
        self.choice = self.slots.choices.get(key)
        if self.choice is None:
            margin = EXCHANGE_MARGIN if self.exchange else FRAMES_MARGIN
            self.choice = self.slots.choices[key] = CopyChoice(margin)
        return self.choice.prefers_frames()

    def start_timer(self) -> Callable[[], None] | None:
        return None if self.choice is None else self.choice.start_timer(self.nbytes)

    def decline(self) -> None:
        if self.slot.claimed.load() == 0:
            self.slot.claimed.add(self.nbytes)
            self.slot.done.add(FAILED)

    def release(self) -> None:
        self.span = None
        if self.sender:
            self.slots.offered -= self.nbytes
            self.slots.free.append(self.slot)
