# cython: binding=True
"""The communication calls of `Win`, with `Flush` and `Flush_local`, which loops call as often.

Every operation is decoded into an `RmaAccess`, checked, and given to its target's `OriginQueue`.
"""

from collections.abc import Callable, Coroutine
from typing import Any

from aiompi._util.coroutine import InlineCoroutine
from aiompi.core.requests import Request
from aiompi.datatypes.buffers import NOTHING, Buffer
from aiompi.datatypes.decoder import decode_spec, parse_buffer
from aiompi.datatypes.device import DeviceArrayError, on_host
from aiompi.errors import MPIError
from aiompi.leaf import objects
from aiompi.leaf.window import fence
from aiompi.ops.op import NO_OP, SUM, Op
from aiompi.ops.reducer import OpBase
from aiompi.rma.arguments import RmaAccess
from aiompi.rma.channel import with_call_name
from aiompi.rma.origin import OriginQueue
from aiompi.rma.state import WindowState, freed_error

PUT, GET, ACCUMULATE, GET_ACCUMULATE, FETCH, SWAP = range(6)


class WinOperations:
    """The one-sided operations of `Win`, whose docstring gives the rules that they share."""

    _window: WindowState | None

    def _live(self, name: str) -> WindowState:
        """Return the window, or raise if it was freed or its rank has left."""
        return self._checked_window(name)

    def _checked_window(self, name: str) -> WindowState:
        window = self._window
        if window is None or window.freed:
            raise freed_error(name)
        if not window.engine.thread:
            window.comm._live()
        return window

    def _call(self, name: str, run: "Step", rank: Any) -> Coroutine[Any, Any, Any]:
        """The coroutine that does ``run`` when it is awaited."""
        global last_call
        call: Any = last_call
        last_call = None
        if call is None or objects.references(call) != 1:
            call = WinCall.__new__(WinCall)
            InlineCoroutine._setup(call, name)
        call._name, call._awaited, call._started = name, False, False
        call.win, call.run = self, run
        call.rank = rank
        typed: Coroutine[Any, Any, Any] = call
        return typed

    def _operation(
        self, name: str, kind: int, origin: Any, rank: Any, target: Any
    ) -> Coroutine[Any, Any, Request]:
        call: Any = self._call(name, start, rank)
        call.kind, call.origin, call.target = kind, origin, target
        typed: Coroutine[Any, Any, Request] = call
        return typed

    def _update(
        self, name: str, kind: int, origin: Any, result: Any, rank: Any, target: Any, op: Any
    ) -> Coroutine[Any, Any, Request]:
        call: Any = self._operation(name, kind, origin, rank, target)
        call.result, call.op = result, op
        typed: Coroutine[Any, Any, Request] = call
        return typed

    def Put(
        self, origin: Any, target_rank: int, target: Any = None
    ) -> Coroutine[Any, Any, Request]:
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
        return self._operation("Put", PUT, origin, target_rank, target)

    def Rput(
        self, origin: Any, target_rank: int, target: Any = None
    ) -> Coroutine[Any, Any, Request]:
        """The same as `Put`, which also returns a request.

        If cancelled, the operation has started and continues, as if its request had been dropped.
        """
        return self._operation("Rput", PUT, origin, target_rank, target)

    def Get(
        self, origin: Any, target_rank: int, target: Any = None
    ) -> Coroutine[Any, Any, Request]:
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
        return self._operation("Get", GET, origin, target_rank, target)

    def Rget(
        self, origin: Any, target_rank: int, target: Any = None
    ) -> Coroutine[Any, Any, Request]:
        """The same as `Get`, which also returns a request.

        If cancelled, the operation has started and continues, as if its request had been dropped.
        """
        return self._operation("Rget", GET, origin, target_rank, target)

    def Accumulate(
        self, origin: Any, target_rank: int, target: Any = None, op: Op = SUM
    ) -> Coroutine[Any, Any, Request]:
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
        return self._update("Accumulate", ACCUMULATE, origin, origin, target_rank, target, op)

    def Raccumulate(
        self, origin: Any, target_rank: int, target: Any = None, op: Op = SUM
    ) -> Coroutine[Any, Any, Request]:
        """The same as `Accumulate`, which also returns a request.

        If cancelled, the operation has started and continues, as if its request had been dropped.
        """
        return self._update("Raccumulate", ACCUMULATE, origin, origin, target_rank, target, op)

    def Get_accumulate(
        self, origin: Any, result: Any, target_rank: int, target: Any = None, op: Op = SUM
    ) -> Coroutine[Any, Any, Request]:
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
        return self._update(
            "Get_accumulate", GET_ACCUMULATE, origin, result, target_rank, target, op
        )

    def Rget_accumulate(
        self, origin: Any, result: Any, target_rank: int, target: Any = None, op: Op = SUM
    ) -> Coroutine[Any, Any, Request]:
        """The same as `Get_accumulate`, which also returns a request.

        If cancelled, the operation has started and continues, as if its request had been dropped.
        """
        return self._update(
            "Rget_accumulate", GET_ACCUMULATE, origin, result, target_rank, target, op
        )

    def Fetch_and_op(
        self, origin: Any, result: Any, target_rank: int, target_disp: int = 0, op: Op = SUM
    ) -> Coroutine[Any, Any, Request]:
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
        return self._update("Fetch_and_op", FETCH, origin, result, target_rank, target_disp, op)

    def Compare_and_swap(
        self, origin: Any, compare: Any, result: Any, target_rank: int, target_disp: int = 0
    ) -> Coroutine[Any, Any, Request]:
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
        return self._update(
            "Compare_and_swap", SWAP, origin, result, target_rank, target_disp, compare
        )

    def Flush(self, rank: int) -> Coroutine[Any, Any, None]:
        """Wait until the operations started on ``rank`` are complete, both here and at the target.

        Args:
            rank: A rank that this one has an open epoch on, or ``PROC_NULL``. The epoch stays open.

        Raises:
            MPIError: If no epoch is open on ``rank``. Otherwise, the first error of those
                operations that no request has raised.
            ProcFailedError: If ``rank`` has died.

        If cancelled, the operations continue and still use their buffers.
        """
        return self._call("Flush", flush_remote, rank)

    def Flush_local(self, rank: int) -> Coroutine[Any, Any, None]:
        """Wait until the operations started on ``rank`` no longer use their buffers.

        The target may not have changed yet. The argument and the errors are as for `Flush`.

        If cancelled, the operations continue and still use their buffers.
        """
        return self._call("Flush_local", flush_local, rank)


class WinCall(InlineCoroutine):
    """The coroutine of a method of `Win`. Its first step calls ``run``.

    That returns the call's result, or a coroutine that does the rest.
    """

    run: "Step"
    win: WinOperations | None
    kind: int
    origin: Any
    result: Any
    rank: Any
    """Or a group."""
    target: Any
    """Or an assertion."""
    op: Any
    """Or a lock type, or the value to compare with. A call sets only the fields that it uses."""

    def _begin(self) -> Any:
        global last_call
        win = self.win
        assert win is not None
        outcome = self.run(win._checked_window(self._name), self._name, self)
        if outcome is None or outcome is True or type(outcome) is Request:
            self.win, last_call = None, self
            return outcome
        self._inner = outcome  # and ``win`` keeps the window from being dropped meanwhile
        return None


Step = Callable[[WindowState, str, WinCall], Any]
last_call: WinCall | None = None
"""A finished call. The next one uses it again if nothing else refers to it."""


def flush_remote(window: WindowState, name: str, call: WinCall) -> Any:
    """The step of `WinOperations.Flush`."""
    return _flush(window, name, call.rank, True)


def flush_local(window: WindowState, name: str, call: WinCall) -> Any:
    """The step of `WinOperations.Flush_local`."""
    return _flush(window, name, call.rank, False)


def _flush(window: WindowState, name: str, rank: Any, remote: bool) -> Any:
    queue = window.queue_of(name, "rank", rank)
    if queue is not None:
        if not (queue.accessible or window.fenced):
            raise window.sync_error(name, f"rank {queue.rank} is not locked")
        if not queue.is_flushed(remote):
            return window.flush(name, [queue], remote)
    fence()  # direct writes must be visible before any later load, such as of another rank's flag
    return window.yield_if_due()


def start(window: WindowState, name: str, call: WinCall) -> Any:
    """Check and start an operation."""
    try:
        queue = _check(window, name, call)
        if queue is not None:
            return window.start(name, queue, window.access)
    except BaseException as error:
        window.access = RmaAccess()
        if type(error) is DeviceArrayError:
            return _start_on_device(window, name, call)
        call.op = call.result = None
        if isinstance(error, MPIError) and not str(error).startswith(name):
            raise with_call_name(window.call(name), error) from None
        raise
    finally:
        call.origin = None
    window.access = RmaAccess()  # the target is PROC_NULL
    return window.completed()


def _check(window: WindowState, name: str, call: WinCall) -> OriginQueue | None:
    """Fill the window's ``access``, and return the target's queue."""
    if call.kind <= GET:
        data = _decode(window.access.first, call.origin, call.kind == GET)
        queue = window.target_of(name, call.rank)
        if queue is not None:
            window.access.check_copy(data, call.target, call.kind == PUT)
    else:
        queue = _decode_update(window, name, call)
        call.op = call.result = None
    if queue is not None:
        window.check_target(queue, window.access)
    return queue


def _start_on_device(window: WindowState, name: str, call: WinCall) -> Any:
    from aiompi.datatypes.cuda.buffer import Staging
    from aiompi.rma.device import staged

    access, swapped = window.access, (call.origin, call.op) if call.kind == SWAP else ()
    staging = Staging()
    try:
        with staging:
            queue = _check(window, name, call)
        if queue is not None:
            queue.check_present(name)
    except MPIError as error:
        if str(error).startswith(name):
            raise
        raise with_call_name(window.call(name), error) from None
    finally:
        window.access, call.op, call.result = RmaAccess(), None, None
    if queue is None:
        return window.completed()
    window.unfenced = window.fenced
    if access.size == 0:
        return window.completed()
    access.keep_datatype()
    rma_op = queue._new_op(name)
    queue._start(rma_op, staged(rma_op, access, staging, queue._move(rma_op, access), swapped))
    return window._pending(queue, rma_op, access.size)


def _decode_update(window: WindowState, name: str, call: WinCall) -> OriginQueue | None:
    access, kind, op, result = window.access, call.kind, call.op, call.result
    old = NOTHING if kind == ACCUMULATE else _decode(access.second, result, True)
    reads_only = kind in (GET_ACCUMULATE, FETCH) and isinstance(op, OpBase) and _is_no_op(op)
    data = old if reads_only else _decode(access.first, call.origin, False)
    expected = _decode(Buffer.__new__(Buffer), op, False) if kind == SWAP else data
    queue = window.target_of(name, call.rank)
    if queue is None:
        return None
    if kind == FETCH:
        access.check_fetch(data, old, call.target, op)
    elif kind == SWAP:
        access.check_swap(data, expected, old, call.target)
    else:
        access.check_accumulate(data, None if kind == ACCUMULATE else old, call.target, op)
    return queue


def _decode(memory: Buffer, spec: Any, writable: bool) -> Buffer:
    buffer = decode_spec(memory, spec, writable)
    return on_host(parse_buffer(spec, writable)) if buffer is None else buffer


def _is_no_op(op: OpBase) -> bool:
    return op._code == NO_OP._code
