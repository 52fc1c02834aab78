from aiompi.leaf.memory import Span

class Word:
    """A sequentially consistent 64-bit integer in shared memory."""

    def __init__(self, memory: Span, offset: int) -> None: ...
    def load(self) -> int: ...
    def exchange(self, value: int) -> int:
        """Store ``value`` and return the old one."""

    def add(self, amount: int) -> int:
        """Add ``amount`` and return the old value."""

class Ring:
    """One end of a ring in zeroed memory. One end only pushes; the other only peeks and pops."""

    payload_offset: int
    """Where in the ring's memory the payload that `peek` found starts."""

    def __init__(self, memory: Span, tail: Word, header_size: int) -> None: ...
    def push(self, header: Span, payload: Span, offset: int, nbytes: int) -> bool:
        """Append a record of at most a quarter of the ring, if there is room."""

    def has_room(self, nbytes: int) -> bool: ...
    def peek(self, header: Span, tries: int = 1) -> int:
        """Copy the next record's header out and return its payload's length.

        The result is -1 if there is no record after ``tries`` looks.
        """

    def prefetch(self) -> None:
        """Start to bring the next record into this core's cache."""

    def pop(self) -> bool:
        """Remove the record that `peek` found. True if the producer has more room now."""

def address(span: Span) -> int: ...
def copy_across(pid: int, here: Span, there: int, offset: int, nbytes: int, outward: bool) -> None:
    """Copy a range between ``here`` and address ``there`` of process ``pid``, or raise OSError."""

def allow_copies(pid: int) -> None:
    """Let ``pid`` and its descendants copy to and from this process."""
