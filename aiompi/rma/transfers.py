# cython: binding=True
"""The operations of `Win`, and the flushes of one rank, which follow them in every tight loop."""

from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

from aiompi.comm.base import CommBase
from aiompi.comm.constructors import handle_on
from aiompi.core.requests import Request
from aiompi.datatypes.elements import WIDTH_MASK
from aiompi.errors import ArgumentValueError, ErrorClass
from aiompi.leaf import threads
from aiompi.ops.op import NO_OP, SUM, Op

if TYPE_CHECKING:
    from aiompi.rma.window import Window

NO_RESULT = object()
Outcome = Request | Coroutine[Any, Any, Request]
"""The request of an operation that has started, or what its caller must await to get that."""


class WinTransfers:
    """Each operation starts, and gives a request. Its buffers are in use until that is complete.

    The request may be dropped: the call that ends the epoch, or a flush, waits for the operation
    and raises its error. ``target`` is a displacement, or ``(displacement, count, datatype)``;
    what is left out is as in ``origin``. Cancelling a request frees its buffers, and may leave
    some or all of the elements changed at the target.

    While many operations on its target are incomplete, a call waits for the oldest of them. If the
    call is cancelled, its operation goes on as if the request had been dropped.
    """

    _window: "Window | None"

    def _live(self, name: str) -> "Window":
        """The window, or an error that says why this thread can't use it."""
        return self._here(name)

    def _here(self, name: str) -> "Window":
        window = self._window
        if window is None or window.freed:
            raise ArgumentValueError(
                f"{name}: the window is WIN_NULL, or was freed", ErrorClass.WIN
            )
        if window.context.engine.thread != threads.get_ident():
            handle_on(window.context, CommBase)._live()
        return window

    async def Put(self, origin: Any, target_rank: int, target: Any = None) -> Request:
        """Start to write ``origin`` to a rank's window."""
        window = self._here("Put")
        outcome = copy(window, "Put", origin, target_rank, target, True)
        return outcome if isinstance(outcome, Request) else await outcome

    async def Rput(self, origin: Any, target_rank: int, target: Any = None) -> Request:
        """As `Put`. A complete request means that ``origin`` may change; `Flush` delivers."""
        window = self._here("Rput")
        outcome = copy(window, "Rput", origin, target_rank, target, True)
        return outcome if isinstance(outcome, Request) else await outcome

    async def Get(self, origin: Any, target_rank: int, target: Any = None) -> Request:
        """Start to read from a rank's window into ``origin``."""
        window = self._here("Get")
        outcome = copy(window, "Get", origin, target_rank, target, False)
        return outcome if isinstance(outcome, Request) else await outcome

    async def Rget(self, origin: Any, target_rank: int, target: Any = None) -> Request:
        """As `Get`."""
        window = self._here("Rget")
        outcome = copy(window, "Rget", origin, target_rank, target, False)
        return outcome if isinstance(outcome, Request) else await outcome

    async def Accumulate(
        self, origin: Any, target_rank: int, target: Any = None, op: Op = SUM
    ) -> Request:
        """Start to combine ``origin`` into a rank's window, with a predefined ``op``.

        Each element changes atomically. One rank's updates take effect in the order of its calls.
        """
        window = self._here("Accumulate")
        outcome = combine(window, "Accumulate", origin, NO_RESULT, target_rank, target, op)
        return outcome if isinstance(outcome, Request) else await outcome

    async def Raccumulate(
        self, origin: Any, target_rank: int, target: Any = None, op: Op = SUM
    ) -> Request:
        """As `Accumulate`."""
        window = self._here("Raccumulate")
        outcome = combine(window, "Raccumulate", origin, NO_RESULT, target_rank, target, op)
        return outcome if isinstance(outcome, Request) else await outcome

    async def Get_accumulate(
        self, origin: Any, result: Any, target_rank: int, target: Any = None, op: Op = SUM
    ) -> Request:
        """As `Accumulate`, and ``result`` gets the old values. ``NO_OP`` ignores ``origin``."""
        window = self._here("Get_accumulate")
        outcome = combine(window, "Get_accumulate", origin, result, target_rank, target, op)
        return outcome if isinstance(outcome, Request) else await outcome

    async def Rget_accumulate(
        self, origin: Any, result: Any, target_rank: int, target: Any = None, op: Op = SUM
    ) -> Request:
        """As `Get_accumulate`."""
        window = self._here("Rget_accumulate")
        outcome = combine(window, "Rget_accumulate", origin, result, target_rank, target, op)
        return outcome if isinstance(outcome, Request) else await outcome

    async def Fetch_and_op(
        self, origin: Any, result: Any, target_rank: int, target_disp: int = 0, op: Op = SUM
    ) -> Request:
        """As `Get_accumulate`, for one element."""
        window = self._here("Fetch_and_op")
        outcome = fetch(window, origin, result, target_rank, target_disp, op)
        return outcome if isinstance(outcome, Request) else await outcome

    async def Compare_and_swap(
        self, origin: Any, compare: Any, result: Any, target_rank: int, target_disp: int = 0
    ) -> Request:
        """Start to replace one integer if it equals ``compare``. ``result`` gets the old value."""
        window = self._here("Compare_and_swap")
        outcome = swap(window, origin, compare, result, target_rank, target_disp)
        return outcome if isinstance(outcome, Request) else await outcome

    async def Flush(self, rank: int) -> None:
        """Wait until the operations started on ``rank`` are complete, here and there.

        Cancelling a flush leaves them running.
        """
        window = self._here("Flush")
        if not window.flush(rank):
            await flush(window, "Flush", rank, True)
        elif not window.may_go_on():
            await rest(window)

    async def Flush_local(self, rank: int) -> None:
        """Wait until the operations started on ``rank`` no longer use their buffers."""
        window = self._here("Flush_local")
        if not window.flush(rank):
            await flush(window, "Flush_local", rank, False)
        elif not window.may_go_on():
            await rest(window)


async def rest(window: "Window") -> Request:
    """Let the loop turn, after a call that is over."""
    await window.finished.wait()
    return window.nothing_to_do()


def flush(window: Any, name: str, rank: Any, remote: bool) -> Any:
    """The general path of a flush."""
    return window.flush_one(name, rank, remote)


def copy(
    window: "Window", name: str, origin: Any, rank: Any, target: Any, outward: bool
) -> Outcome:
    """Start a put or a get."""
    buffer = window.context.parse(name, origin, not outward)
    if window.copy(buffer, rank, target, outward):
        return rest(window) if window.must_rest(buffer) else window.complete()
    general = window
    return general.start_copy(name, buffer, rank, target, outward)


def combine(
    window: "Window", name: str, origin: Any, result: Any, rank: Any, target: Any, op: Any
) -> Outcome:
    """Start an accumulate."""
    old = None if result is NO_RESULT else window.context.parse(name, result, True)
    operand = old if op is NO_OP and old is not None else window.context.parse(name, origin, False)
    if window.combine(operand, old, rank, target, op):
        return rest(window) if window.must_rest(operand) else window.complete()
    general = window
    return general.start_update(name, operand, old, rank, target, op)


def fetch(
    window: "Window", origin: Any, result: Any, rank: Any, displacement: Any, op: Any
) -> Outcome:
    """Start a `Fetch_and_op`."""
    old = window.context.parse("Fetch_and_op", result, True)
    operand = old if op is NO_OP else window.context.parse("Fetch_and_op", origin, False)
    one = type(displacement) is int and operand.size == operand.element & WIDTH_MASK
    if one and window.combine(operand, old, rank, displacement, op):
        return rest(window) if window.must_rest(old) else window.complete()
    general = window
    return general.start_fetch(operand, old, rank, displacement, op)


def swap(
    window: "Window", origin: Any, compare: Any, result: Any, rank: Any, displacement: Any
) -> Outcome:
    """Start a `Compare_and_swap`."""
    new = window.context.parse("Compare_and_swap", origin, False)
    expected = window.context.parse("Compare_and_swap", compare, False)
    old = window.context.parse("Compare_and_swap", result, True)
    if window.swap(new, expected, old, rank, displacement):
        return rest(window) if window.must_rest(old) else window.complete()
    general = window
    return general.start_swap(new, expected, old, rank, displacement)
