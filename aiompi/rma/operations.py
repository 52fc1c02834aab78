# cython: binding=True
"""The communication calls of `Win`, with `Flush` and `Flush_local`, which loops call as often.

Each call tries the direct path first, and then the general path of `WindowState`.
"""

from functools import partial
from typing import Any

from aiompi.comm.base import CommBase
from aiompi.comm.constructors import new_handle
from aiompi.core.requests import Request
from aiompi.datatypes.elements import WIDTH_MASK
from aiompi.errors import ArgumentValueError, ErrorClass
from aiompi.leaf import threads
from aiompi.ops.op import NO_OP, SUM, Op
from aiompi.rma.arguments import check_accumulate, check_copy, check_fetch, check_swap
from aiompi.rma.state import RequestOrCoroutine, WindowState

NO_RESULT = object()


class WinOperations:
    """The one-sided operations of `Win`, whose docstring gives the rules that they share."""

    _window: WindowState | None

    def _live(self, name: str) -> WindowState:
        """Return the window, or raise if it was freed or this thread may not use it."""
        return self._checked_window(name)

    def _checked_window(self, name: str) -> WindowState:
        window = self._window
        if window is None or window.freed:
            raise ArgumentValueError(
                f"{name}: the window is WIN_NULL, or was freed", ErrorClass.WIN
            )
        if window.context.engine.thread != threads.get_ident():
            new_handle(window.context, CommBase)._live()
        return window

    async def Put(self, origin: Any, target_rank: int, target: Any = None) -> Request:
        """Start to write ``origin`` to a rank's window. Puts are neither atomic nor ordered.

        Args:
            origin: The data, as a buffer spec; see `Comm`. It may be a strided array.
            target_rank: The rank whose window is accessed, or ``PROC_NULL`` to do nothing.
            target: A displacement, or ``(displacement, count, datatype)``. The displacement is in
                the target's ``disp_unit`` and defaults to 0. The count and datatype default to
                those of ``origin``.

        Returns:
            A request. Once it is complete, ``origin`` may change, but only a flush or the end of
            the epoch guarantees that the target has the data. It may be dropped; see `Win`.

        Raises:
            MPIError: If no epoch is open on the target, the access is outside its window, or the
                types or sizes do not match. Nothing has then changed.
            ProcFailedError: If the target has died.

        If cancelled, the operation has started and continues, as if its request had been dropped.
        """
        window = self._checked_window("Put")
        started = copy(window, "Put", origin, target_rank, target, True)
        return started if isinstance(started, Request) else await started

    async def Rput(self, origin: Any, target_rank: int, target: Any = None) -> Request:
        """The same as `Put`, which also returns a request.

        If cancelled, the operation has started and continues, as if its request had been dropped.
        """
        window = self._checked_window("Rput")
        started = copy(window, "Rput", origin, target_rank, target, True)
        return started if isinstance(started, Request) else await started

    async def Get(self, origin: Any, target_rank: int, target: Any = None) -> Request:
        """Start to read from a rank's window. Gets are neither atomic nor ordered.

        Args:
            origin: The buffer to fill, as a buffer spec; see `Comm`. It may be a strided array.
            target_rank: The rank whose window is accessed, or ``PROC_NULL`` to do nothing.
            target: A displacement, or ``(displacement, count, datatype)``. The displacement is in
                the target's ``disp_unit`` and defaults to 0. The count and datatype default to
                those of ``origin``.

        Returns:
            A request. Once it is complete, ``origin`` holds the data. It may be dropped; see `Win`.

        Raises:
            MPIError: If no epoch is open on the target, the access is outside its window, or the
                types or sizes do not match. Nothing has then changed.
            ProcFailedError: If the target has died.

        If cancelled, the operation has started and continues, as if its request had been dropped.
        """
        window = self._checked_window("Get")
        started = copy(window, "Get", origin, target_rank, target, False)
        return started if isinstance(started, Request) else await started

    async def Rget(self, origin: Any, target_rank: int, target: Any = None) -> Request:
        """The same as `Get`, which also returns a request.

        If cancelled, the operation has started and continues, as if its request had been dropped.
        """
        window = self._checked_window("Rget")
        started = copy(window, "Rget", origin, target_rank, target, False)
        return started if isinstance(started, Request) else await started

    async def Accumulate(
        self, origin: Any, target_rank: int, target: Any = None, op: Op = SUM
    ) -> Request:
        """Start to combine ``origin`` into a rank's window.

        Each element changes atomically, and one rank's accumulates take effect in the order of its
        calls. Without native atomics, an accumulate locks the target's window for at most one
        slice. A process that is stopped at that moment blocks the other accumulates; one that dies
        does not.

        Args:
            origin: The operands, as a buffer spec; see `Comm`.
            target_rank: The rank whose window is accessed, or ``PROC_NULL`` to do nothing.
            target: A displacement, or ``(displacement, count, datatype)``. The displacement is in
                the target's ``disp_unit`` and defaults to 0. The count and datatype default to
                those of ``origin``.
            op: A predefined operation, or ``REPLACE``.

        Returns:
            A request. Once it is complete, ``origin`` may change. It may be dropped; see `Win`.

        Raises:
            MPIError: If no epoch is open on the target, the access is outside its window, or the
                types or sizes do not match. Also if ``op`` does not support the datatype. Nothing
                has then changed.
            ProcFailedError: If the target has died.

        If cancelled, the operation has started and continues, as if its request had been dropped.
        """
        window = self._checked_window("Accumulate")
        started = accumulate(window, "Accumulate", origin, NO_RESULT, target_rank, target, op)
        return started if isinstance(started, Request) else await started

    async def Raccumulate(
        self, origin: Any, target_rank: int, target: Any = None, op: Op = SUM
    ) -> Request:
        """The same as `Accumulate`, which also returns a request.

        If cancelled, the operation has started and continues, as if its request had been dropped.
        """
        window = self._checked_window("Raccumulate")
        started = accumulate(window, "Raccumulate", origin, NO_RESULT, target_rank, target, op)
        return started if isinstance(started, Request) else await started

    async def Get_accumulate(
        self, origin: Any, result: Any, target_rank: int, target: Any = None, op: Op = SUM
    ) -> Request:
        """Start an `Accumulate` that also fetches the old values, atomically for each element.

        Args:
            origin: The operands, as a buffer spec; see `Comm`.
            result: The buffer for the old values.
            target_rank: The rank whose window is accessed, or ``PROC_NULL`` to do nothing.
            target: A displacement, or ``(displacement, count, datatype)``. The displacement is in
                the target's ``disp_unit`` and defaults to 0. The count and datatype default to
                those of ``origin``.
            op: A predefined operation, or ``REPLACE``. ``NO_OP`` is an atomic read, which uses
                ``result`` in place of ``origin``.

        Returns:
            A request. Once it is complete, ``result`` holds the old values and ``origin`` may
            change. It may be dropped; see `Win`.

        Raises:
            MPIError: If no epoch is open on the target, the access is outside its window, or the
                types or sizes do not match. Also if ``op`` does not support the datatype. Nothing
                has then changed.
            ProcFailedError: If the target has died.

        If cancelled, the operation has started and continues, as if its request had been dropped.
        """
        window = self._checked_window("Get_accumulate")
        started = accumulate(window, "Get_accumulate", origin, result, target_rank, target, op)
        return started if isinstance(started, Request) else await started

    async def Rget_accumulate(
        self, origin: Any, result: Any, target_rank: int, target: Any = None, op: Op = SUM
    ) -> Request:
        """The same as `Get_accumulate`, which also returns a request.

        If cancelled, the operation has started and continues, as if its request had been dropped.
        """
        window = self._checked_window("Rget_accumulate")
        started = accumulate(window, "Rget_accumulate", origin, result, target_rank, target, op)
        return started if isinstance(started, Request) else await started

    async def Fetch_and_op(
        self, origin: Any, result: Any, target_rank: int, target_disp: int = 0, op: Op = SUM
    ) -> Request:
        """Start to update one element atomically, and to fetch its old value.

        Args:
            origin: A buffer of one element: the operand.
            result: A buffer of one element of the same type, for the old value.
            target_rank: The rank whose window is accessed, or ``PROC_NULL`` to do nothing.
            target_disp: The element's displacement, in the target's ``disp_unit``.
            op: A predefined operation, or ``REPLACE``. ``NO_OP`` is an atomic read, which ignores
                ``origin``.

        Returns:
            A request. Once it is complete, ``result`` holds the old value. It may be dropped; see
            `Win`.

        Raises:
            MPIError: If no epoch is open on the target, the access is outside its window, or the
                types or sizes do not match. Also if ``op`` does not support the datatype. Nothing
                has then changed.
            ProcFailedError: If the target has died.

        If cancelled, the operation has started and continues, as if its request had been dropped.
        """
        window = self._checked_window("Fetch_and_op")
        started = fetch(window, origin, result, target_rank, target_disp, op)
        return started if isinstance(started, Request) else await started

    async def Compare_and_swap(
        self, origin: Any, compare: Any, result: Any, target_rank: int, target_disp: int = 0
    ) -> Request:
        """Start to replace one element atomically, if it equals ``compare``.

        Args:
            origin: A buffer of one integer, boolean or byte: the new value.
            compare: A buffer of one element of the same type: the expected value.
            result: A buffer of one element of the same type, for the old value.
            target_rank: The rank whose window is accessed, or ``PROC_NULL`` to do nothing.
            target_disp: The element's displacement, in the target's ``disp_unit``.

        Returns:
            A request. Once it is complete, ``result`` holds the old value, which equals ``compare``
            if the swap took place. It may be dropped; see `Win`.

        Raises:
            MPIError: If no epoch is open on the target, the access is outside its window, or the
                types or sizes do not match. Nothing has then changed.
            ProcFailedError: If the target has died.

        If cancelled, the operation has started and continues, as if its request had been dropped.
        """
        window = self._checked_window("Compare_and_swap")
        started = swap(window, origin, compare, result, target_rank, target_disp)
        return started if isinstance(started, Request) else await started

    async def Flush(self, rank: int) -> None:
        """Wait until the operations started on ``rank`` are complete, both here and at the target.

        Args:
            rank: A rank that this one has an open epoch on, or ``PROC_NULL``. The epoch stays open.

        Raises:
            MPIError: If no epoch is open on ``rank``. Otherwise, the first error of those
                operations that no request has raised.
            ProcFailedError: If ``rank`` has died.

        If cancelled, the operations continue and still use their buffers.
        """
        window = self._checked_window("Flush")
        if not window.flush(rank):
            await flush(window, "Flush", rank, True)
        elif not window.may_continue():
            await yield_to_loop(window)

    async def Flush_local(self, rank: int) -> None:
        """Wait until the operations started on ``rank`` no longer use their buffers.

        The target may not have changed yet. The argument and the errors are as for `Flush`.

        If cancelled, the operations continue and still use their buffers.
        """
        window = self._checked_window("Flush_local")
        if not window.flush(rank):
            await flush(window, "Flush_local", rank, False)
        elif not window.may_continue():
            await yield_to_loop(window)


async def yield_to_loop(window: WindowState) -> Request:
    """Let the event loop run once, and return a completed request."""
    await window.finished.wait()
    return window.completed_request()


def flush(window: Any, name: str, rank: Any, remote: bool) -> Any:
    """The general path of a flush."""
    return window.flush_one(name, rank, remote)


def copy(
    window: WindowState, name: str, origin: Any, rank: Any, target: Any, is_put: bool
) -> RequestOrCoroutine:
    """Start a put or a get."""
    buffer = window.context.parse(name, origin, not is_put)
    if window.copy(buffer, rank, target, is_put):
        return yield_to_loop(window) if window.must_yield(buffer) else window._completed_request()
    general = window
    return general.start(name, rank, partial(check_copy, buffer, target, is_put))


def accumulate(
    window: WindowState, name: str, origin: Any, result: Any, rank: Any, target: Any, op: Any
) -> RequestOrCoroutine:
    """Start an accumulate."""
    old = None if result is NO_RESULT else window.context.parse(name, result, True)
    operand = old if op is NO_OP and old is not None else window.context.parse(name, origin, False)
    if window.accumulate(operand, old, rank, target, op):
        return yield_to_loop(window) if window.must_yield(operand) else window._completed_request()
    general = window
    return general.start(name, rank, partial(check_accumulate, operand, old, target, op))


def fetch(
    window: WindowState, origin: Any, result: Any, rank: Any, displacement: Any, op: Any
) -> RequestOrCoroutine:
    """Start a `Fetch_and_op`."""
    old = window.context.parse("Fetch_and_op", result, True)
    operand = old if op is NO_OP else window.context.parse("Fetch_and_op", origin, False)
    one = type(displacement) is int and operand.size == operand.element & WIDTH_MASK
    if one and window.accumulate(operand, old, rank, displacement, op):
        return yield_to_loop(window) if window.must_yield(old) else window._completed_request()
    general = window
    return general.start("Fetch_and_op", rank, partial(check_fetch, operand, old, displacement, op))


def swap(
    window: WindowState, origin: Any, compare: Any, result: Any, rank: Any, displacement: Any
) -> RequestOrCoroutine:
    """Start a `Compare_and_swap`."""
    new = window.context.parse("Compare_and_swap", origin, False)
    expected = window.context.parse("Compare_and_swap", compare, False)
    old = window.context.parse("Compare_and_swap", result, True)
    if window.swap(new, expected, old, rank, displacement):
        return yield_to_loop(window) if window.must_yield(old) else window._completed_request()
    general = window
    check = partial(check_swap, new, expected, old, displacement)
    return general.start("Compare_and_swap", rank, check)
