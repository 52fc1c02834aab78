"""The plans of the calls that make communicators. They span both groups of an intercommunicator.

Each call has a *seed*, which is the same on all ranks and new in each call. It comes from the
call's id, so a plan waits until that is known.

Where they can, ranks exchange only integers, such as a hash of their arguments. Only if those show
a mismatch does a second round exchange the texts for the error.
"""

from collections.abc import Callable
from typing import Any

from aiompi.collectives.call import Call
from aiompi.collectives.data import LIST, NO_DATA, ONE, Data, buffer_data, private_buffer
from aiompi.collectives.fingerprint import KIND, NO_OP
from aiompi.collectives.items import object_data
from aiompi.collectives.schedule import Schedule, Step
from aiompi.collectives.schedule_cache import COLLECTIVES
from aiompi.core.context import Context
from aiompi.core.context_table import child_id
from aiompi.datatypes.buffers import NOTHING, Buffer
from aiompi.datatypes.elements import UNTYPED
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass, MismatchError, MPIError
from aiompi.leaf.memory import Span

ALLGATHER, ALLGATHERV = COLLECTIVES.index("allgather"), COLLECTIVES.index("allgatherv")
ALLREDUCE, BARRIER = COLLECTIVES.index("allreduce of both groups"), COLLECTIVES.index("barrier")
WORD = 8
ROW = 3 * WORD
"""The bytes that each rank gives to `Constructor.allgather_integers`."""
Share = Callable[[int], Any]
Build = Callable[[int, list[Any]], Any]


def mismatch_error(name: str, text: str) -> MismatchError:
    """The error for ranks whose arguments don't match."""
    return MismatchError(f"{name}: {text}", ErrorClass.NOT_SAME)


def name_error(error: MPIError, call: str) -> None:
    """Put the name of a call before the text of an argument error."""
    error.args = (f"{call}: {error}",)


class MessageData(Data):
    """Each message of a barrier carries ``message``. A subclass reads it in `take`."""

    message: Buffer

    def locate(self, step: Step) -> Buffer:
        self.nbytes, self.sent_element = self.message.size, self.element
        return self.message

    def incoming(self, step: Step) -> Buffer | None:
        return None

    def received(self, step: Step, payload: Span) -> None:
        self.take(step, payload, 0, payload.nbytes, 0, 0, 0)


class DigestData(MessageData):
    """The message is this rank's digest, or nothing once it has seen another.

    A chain of messages leads from every rank to every other, so all learn if any two differ.
    """

    digest: int

    def take(
        self, step: Step, frame: Span, at: int, nbytes: int, element: int, layout: int, shape: int
    ) -> bool:
        if nbytes != WORD or frame.word(at) != self.digest:
            self.message = NOTHING
        return True


class Constructor:
    """One rank's part in one call. A subclass holds the arguments.

    If `check` or `share` raises, the call fails on every rank. `build` must succeed or fail alike
    on every rank. ``contributed`` is true once this rank may have sent its part.
    """

    seed: int
    integers: Buffer

    def setup(self, context: Context, name: str, kind: str) -> None:
        """This takes the place of ``__init__``. ``kind`` is one of the fingerprint's `KINDS`."""
        self.context, self.name = context, name
        self.kind = KIND[kind]
        self.contributed = self.mismatched = False
        self.compared: DigestData | None = None

    # What a subclass overrides

    def check(self) -> None:
        """Check the arguments. The call's name is put before the text of an argument error."""

    def share(self, call: Call) -> None:
        """Begin one of the exchanges below. By default the ranks only wait for each other."""
        self.begin(call, call.short_schedule(BARRIER, -1, 0, True, False), NO_DATA)

    def build(self, objects: Any) -> Any:
        """The call's result. ``objects`` is what `allgather` gave, if that was the exchange."""

    def integers_match(self) -> bool:
        """Whether what `allgather_integers` gave shows no mismatch."""
        return True

    def describe(self) -> Any:
        """This rank's arguments, after a mismatch. For `compare` it is a line of text."""

    def shown_rank(self) -> int:
        """This rank's number in the error of `compare`."""
        return self.context.rank

    def raise_mismatch(self, descriptions: list[Any]) -> None:
        """Raise, given each rank's `describe`, or after `compare` the least and the greatest."""
        one, _, rank = descriptions[0].rpartition("\n")
        other, _, other_rank = descriptions[1].rpartition("\n")
        raise mismatch_error(
            self.name, f"rank {rank} gave {one}, but rank {other_rank} gave {other}"
        )

    def after_exchange(self, call: Call) -> None:
        """Load the round that describes a mismatch, if there is one."""
        if self.compared is None:
            self.mismatched = not self.integers_match()
        else:
            self.mismatched = self.compared.message is NOTHING
        if not self.mismatched:
            return
        if self.compared is None:
            data = object_data(call.context, call.name, [self.describe()], call.context.size, LIST)
            call.executor.load(call.short_schedule(ALLGATHERV, -1, 0, True, True), data)
        else:
            ours = f"{self.describe()}\n{self.shown_rank()}"
            data = object_data(call.context, call.name, [[ours, ours]], 1, ONE)
            data.function = _extremes
            call.executor.load(call.short_schedule(ALLREDUCE, -1, 0, True, True), data)

    # The exchanges

    def begin(self, call: Call, schedule: Schedule, data: Data) -> None:
        """Run ``schedule`` over ``data``, whose value goes to `build`."""
        self.contributed = True
        call.begin(self.kind, schedule, data, -1, NO_OP, 0)

    def compare(self, call: Call, digest: int) -> None:
        """Fail unless all ranks give the same ``digest`` of their arguments, in O(log size)."""
        data = self.compared = DigestData.__new__(DigestData)
        data.clear()
        data.digest, data.message = digest, private_buffer(WORD, UNTYPED)
        data.message.set_word(0, digest)
        call.next_round = _after_exchange
        self.begin(call, call.short_schedule(BARRIER, -1, 0, True, False), data)

    def allgather_integers(self, call: Call, first: int, second: int, third: int) -> None:
        """Give every rank three integers of 64 bits, which it reads with `integer`."""
        ours = private_buffer(ROW, UNTYPED)
        ours.set_word(0, first)
        ours.set_word(WORD, second)
        ours.set_word(2 * WORD, third)
        self.allgather_row(call, ours)

    def allgather_row(self, call: Call, ours: Buffer) -> None:
        """Gather every rank's bytes into ``integers``. All give the same number of them."""
        self.integers = private_buffer(ours.size * call.context.size, UNTYPED)
        data = buffer_data()
        data.setup(ours, self.integers, call.context.slice_size)
        data.unit = ours.size
        call.next_round = _after_exchange
        self.begin(call, call.short_schedule(ALLGATHER, -1, ours.size, True, False), data)

    def integer(self, rank: int, index: int) -> int:
        """One of the integers that ``rank`` gave."""
        return self.integers.word(rank * ROW + index * WORD)

    def set_integer(self, rank: int, index: int, value: int) -> None:
        """Replace one of the integers that ``rank`` gave."""
        self.integers.set_word(rank * ROW + index * WORD, value)

    def allgather(self, call: Call, value: Any) -> None:
        """Give `build` every rank's ``value``, in rank order."""
        data = object_data(call.context, call.name, [value], call.context.size, LIST)
        self.begin(call, call.short_schedule(ALLGATHERV, -1, 0, True, True), data)

    def __call__(self, value: Any) -> Any:
        if self.mismatched:
            self.raise_mismatch(value)
        return self.build(value)


def _after_exchange(call: Call) -> None:
    constructor: Any = call.make_result
    constructor.after_exchange(call)


def _extremes(one: list[Any], other: list[Any]) -> list[Any]:
    return [min(one[0], other[0]), max(one[1], other[1])]


def run_constructor(call: Call, constructor: Constructor) -> None:
    """The plan of a `Constructor`."""
    identity = call.identity
    if identity.held:
        call.defers(run_constructor, (constructor,))
        return
    constructor.seed = child_id(child_id(call.context.id, identity.counter.key), identity.serial)
    try:
        constructor.check()
    except (ArgumentTypeError, ArgumentValueError) as error:
        name_error(error, f"{constructor.name} on rank {constructor.context.rank}")
        raise
    call.make_result = constructor
    constructor.share(call)


class Callbacks(Constructor):
    """``share(seed)`` gives a contribution, and ``build(seed, contributions)`` the result."""

    def __init__(self, share: Share, build: Build) -> None:
        self.on_share, self.on_build = share, build

    def share(self, call: Call) -> None:
        self.allgather(call, self.on_share(self.seed))

    def build(self, objects: Any) -> Any:
        return self.on_build(self.seed, objects or [])
