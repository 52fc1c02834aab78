# cython: binding=True
"""`Request`, with MPI's ``Wait`` and ``Test`` families on top of the future that it is.

A request is active until one of these, or ``await``, has reported it complete.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from aiompi._util.coroutine import InlineCoroutine
from aiompi._util.handles import HandleMethods
from aiompi.core.constants import UNDEFINED
from aiompi.core.futures import FutureType, RequestFuture, log_error_when_done
from aiompi.core.operation import Completed, Operation, WaitSet
from aiompi.core.progress import ProgressEngine
from aiompi.core.status import Status, check_status
from aiompi.errors import ArgumentTypeError, ErrorClass, MessageError
from aiompi.leaf import objects
from aiompi.transports.table import POLL_IN

Statuses = list[Status] | tuple[Status, ...] | None
Requests = tuple["Request", ...]
NONE_DONE, NONE_ACTIVE = -1, -2
"""In place of the index of a request."""


class Request(RequestFuture, FutureType, HandleMethods):  # type: ignore[misc]  # each has `_callbacks`
    """An operation in progress. It is both an asyncio future and an MPI request.

    The operation advances whether or not anyone waits for it, and keeps its buffer alive. The
    result is the object of an object receive or collective, the `Status` of a buffer receive, and
    otherwise None.

    **As a future.** Await it any number of times, or pass it to `asyncio.wait`, `asyncio.gather`
    and the like. Cancelling a task that awaits the request cancels the operation; see `cancel`.
    Cancelling `asyncio.wait` does not.

    **As an MPI request.** The ``Wait`` methods wait, and the ``Test`` methods poll once, so a loop
    on `Test` advances without the event loop. Their lower-case forms also return the received
    objects. A request is *active* until one of them, or ``await``, has reported it complete. After
    that it is false, equals ``REQUEST_NULL``, and is skipped by `Waitany`; `result` still works.

    A receive's buffer belongs to the request until its result has been taken by ``await``,
    `result`, or a ``Wait`` or ``Test`` method. A receive or a collective whose result is never
    taken is logged to the ``aiompi`` logger, and so is an error that nobody retrieved; `Free` says
    that the result is not wanted.

    Requests compare and hash by identity. The one exception is that, as in MPI, every inactive
    request equals ``REQUEST_NULL``. ``Request(request)`` makes a second handle on the same
    operation, which becomes inactive by itself.
    """

    def __bool__(self) -> bool:
        return self._active

    def __await__(self) -> Any:
        call = request_call("await", await_one, self, None, True)
        call._awaited = True
        return call

    def __hash__(self) -> int:
        return id(self) >> 4

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Request):
            return NotImplemented
        if self is REQUEST_NULL or other is REQUEST_NULL:
            return not (self or other)
        return self is other

    def __repr__(self) -> str:
        operation = self._operation
        if operation is None:
            return "<aiompi.Request null>"
        state = "cancelled" if operation.cancelled else "done" if operation.done else "pending"
        return f"<aiompi.Request {state}: {operation.describe()}>"

    def _pending(self) -> Operation | None:
        operation = self._operation
        return operation if self._active and operation is not None and not operation.done else None

    def _test(self) -> bool:
        """Poll once if it is pending. True if it then is not."""
        operation = self._pending()
        if operation is None:
            return True
        poll_once(operation)
        return operation.done

    def _report(self, status: Status | None) -> Any:
        """Make a done request inactive. Return its object, or raise its error."""
        operation = self._operation
        if not self._active or operation is None or type(operation) is Completed:
            self._active = False
            if status is not None:
                status._reset(False)
            return None
        self._active = False
        if operation.cancelled:
            if status is not None:
                operation.fill(status)
            return None
        self._observed = True
        return operation.object_result(status)

    def Cancel(self) -> None:
        """Cancel as MPI does: only if nothing was or will be delivered.

        Then call `Wait` with a `Status`. If `Status.Is_cancelled` is true, no message was or will
        be delivered, and a receive's buffer is unchanged.

        - A pending receive is cancelled, unless it has begun to write to its buffer.
        - A send is cancelled if its envelope has not been sent. Otherwise it completes from a
          private copy, without waiting for the receiver.
        - A synchronous send that no receive has matched is cancelled as soon as the receiver has
          answered.
        - An operation that failed because its peer left is cancelled, if nobody has taken that
          error.
        """
        if self._operation is not None:
            self._operation.withdraw()

    def Free(self) -> None:
        """Make the request inactive, and let the operation finish. An error of it is logged."""
        operation = self._operation
        if operation is not None and not self._observed:
            log_error_when_done(operation)
        self._active = False
        self._observed = True

    def free(self) -> None:
        """As `Free`."""
        self.Free()

    def Get_status(self, status: Status | None = None) -> bool:
        """As `Test`, but the request stays active and keeps its buffer."""
        check_status(status)
        if not self._test():
            return False
        self._describe(status)
        return True

    def get_status(self, status: Status | None = None) -> bool:
        """As `Get_status`. `status` is filled as by `Wait`."""
        return self.Get_status(status)

    def _describe(self, status: Status | None) -> None:
        if status is not None:
            status._reset(False)
            if self._active and self._operation is not None:
                self._operation.fill(status)

    def wait(self, status: Status | None = None) -> Coroutine[Any, Any, Any]:
        """As `Wait`, but return the received object, or None if there is none.

        If cancelled, the operation goes on.
        """
        return request_call("wait", wait_one, self, status, True)

    def Wait(self, status: Status | None = None) -> Coroutine[Any, Any, bool]:
        """Wait until the operation is complete or cancelled, and make the request inactive.

        Args:
            status: A `Status` to fill. It is empty for a request that is null or inactive.

        Returns:
            True.

        Raises:
            MPIError: The operation failed.

        If cancelled, the operation goes on.
        """
        return request_call("Wait", wait_one, self, status, False)

    def test(self, status: Status | None = None) -> tuple[bool, Any]:
        """As `Test`, but return the flag and the received object. `status` is as for `Wait`."""
        check_status(status)
        return (True, self._report(status)) if self._test() else (False, None)

    def Test(self, status: Status | None = None) -> bool:
        """Poll once. If the operation is complete, do as `Wait` does.

        Returns:
            True if the operation is complete or cancelled, or the request is inactive.
        """
        check_status(status)
        if not self._test():
            return False
        self._report(status)
        return True

    @classmethod
    def waitall(
        cls, requests: Iterable["Request"], statuses: Statuses = None
    ) -> Coroutine[Any, Any, list[Any]]:
        """As `Waitall`, but return the list of received objects.

        If cancelled, the operations go on.
        """
        return request_call("waitall", wait_all, requests, statuses, True)

    @classmethod
    def Waitall(
        cls, requests: Iterable["Request"], statuses: Statuses = None
    ) -> Coroutine[Any, Any, bool]:
        """Wait until all the requests are complete, and make them inactive.

        Args:
            requests: The requests. Null and inactive ones are skipped.
            statuses: A list of `Status` objects to fill, which is extended if it is too short.

        Returns:
            True.

        Raises:
            MPIError: An operation failed. The other requests stay active, so another call gives
                their results. The loss of a peer is raised at once, without waiting for the rest.
            TypeError: `requests` is not a list of requests.

        If cancelled, the operations go on.
        """
        return request_call("Waitall", wait_all, requests, statuses, False)

    @classmethod
    def testall(
        cls, requests: Iterable["Request"], statuses: Statuses = None
    ) -> tuple[bool, list[Any] | None]:
        """Poll once, with the arguments of `Waitall`. Return a flag, and the objects or None."""
        checked = polled(requests, statuses)
        if not all_finished(checked):
            return False, None
        return True, report_all(checked, statuses, True)

    @classmethod
    def Testall(cls, requests: Iterable["Request"], statuses: Statuses = None) -> bool:
        """Poll once. If all are complete, do as `Waitall` does and return True."""
        checked = polled(requests, statuses)
        if not all_finished(checked):
            return False
        report_all(checked, statuses, False)
        return True

    @classmethod
    def waitany(
        cls, requests: Iterable["Request"], status: Status | None = None
    ) -> Coroutine[Any, Any, tuple[int, Any]]:
        """As `Waitany`, but return the index and the received object.

        If cancelled, the operations go on.
        """
        return request_call("waitany", wait_any, requests, status, True)

    @classmethod
    def Waitany(
        cls, requests: Iterable["Request"], status: Status | None = None
    ) -> Coroutine[Any, Any, int]:
        """Wait until one of the requests is complete, and make that one inactive.

        Args:
            requests: The requests. Null and inactive ones are skipped.
            status: A `Status` to fill for that request.

        Returns:
            Its index, or ``UNDEFINED`` if no request is active.

        Raises:
            MPIError: Its operation failed.

        If cancelled, the operations go on.
        """
        return request_call("Waitany", wait_any, requests, status, False)

    @classmethod
    def testany(
        cls, requests: Iterable["Request"], status: Status | None = None
    ) -> tuple[int, bool, Any]:
        """As `Testany`, with the arguments of `Waitany`. Return the index, flag and object."""
        check_status(status)
        checked = polled(requests, None)
        index = first_done(checked)
        return shown_index(index), index != NONE_DONE, report_at(checked, index, status)

    @classmethod
    def Testany(
        cls, requests: Iterable["Request"], status: Status | None = None
    ) -> tuple[int, bool]:
        """Poll once. If a request is complete, do as `Waitany` does.

        Returns:
            Its index or ``UNDEFINED``, and True if one was complete or none is active.
        """
        check_status(status)
        checked = polled(requests, None)
        index = first_done(checked)
        report_at(checked, index, status)
        return shown_index(index), index != NONE_DONE

    @classmethod
    def waitsome(
        cls, requests: Iterable["Request"], statuses: Statuses = None
    ) -> Coroutine[Any, Any, tuple[list[int] | None, list[Any] | None]]:
        """As `Waitsome`, but return the indices and the objects, or two Nones.

        If cancelled, the operations go on.
        """
        return request_call("waitsome", wait_some, requests, statuses, True)

    @classmethod
    def Waitsome(
        cls, requests: Iterable["Request"], statuses: Statuses = None
    ) -> Coroutine[Any, Any, list[int] | None]:
        """Wait until at least one request is complete, and make all complete ones inactive.

        The arguments and errors are those of `Waitall`. `statuses` is filled in the order of the
        indices.

        Returns:
            The indices of the complete requests, or None if no request is active.

        If cancelled, the operations go on.
        """
        return request_call("Waitsome", wait_some, requests, statuses, False)

    @classmethod
    def testsome(
        cls, requests: Iterable["Request"], statuses: Statuses = None
    ) -> tuple[list[int] | None, list[Any] | None]:
        """Poll once, with the arguments of `Waitall`. Answer as `waitsome`, or with empty lists."""
        answer: tuple[Any, Any] = report_some(polled(requests, statuses), statuses, True)
        return answer

    @classmethod
    def Testsome(cls, requests: Iterable["Request"], statuses: Statuses = None) -> list[int] | None:
        """Poll once, and answer as `Waitsome` does. The list may be empty."""
        indices: list[int] | None = report_some(polled(requests, statuses), statuses, False)
        return indices

    @classmethod
    def Get_status_all(cls, requests: Iterable["Request"], statuses: Statuses = None) -> bool:
        """As `Testall`, but the requests stay active."""
        checked = polled(requests, statuses)
        if not all_finished(checked):
            return False
        describe_each(checked, statuses)
        return True

    @classmethod
    def Get_status_any(
        cls, requests: Iterable["Request"], status: Status | None = None
    ) -> tuple[int, bool]:
        """As `Testany`, but the requests stay active."""
        check_status(status)
        checked = polled(requests, None)
        index = first_done(checked)
        if index >= 0:
            describe_each((checked[index],), None if status is None else [status])
        return shown_index(index), index != NONE_DONE

    @classmethod
    def Get_status_some(
        cls, requests: Iterable["Request"], statuses: Statuses = None
    ) -> list[int] | None:
        """As `Testsome`, but the `requests` stay active. See `Waitall` for `statuses`."""
        checked = polled(requests, statuses)
        indices = all_done(checked)
        if indices:
            describe_each(chosen(checked, indices), statuses)
        return indices

    @classmethod
    def get_status_all(cls, requests: Iterable["Request"], statuses: Statuses = None) -> bool:
        """As `Get_status_all`, with the arguments of `Waitall`."""
        return cls.Get_status_all(requests, statuses)

    @classmethod
    def get_status_any(
        cls, requests: Iterable["Request"], status: Status | None = None
    ) -> tuple[int, bool]:
        """As `Get_status_any`, with the arguments of `Waitany`."""
        return cls.Get_status_any(requests, status)

    @classmethod
    def get_status_some(
        cls, requests: Iterable["Request"], statuses: Statuses = None
    ) -> list[int] | None:
        """As `Get_status_some`, with the arguments of `Waitall`."""
        return cls.Get_status_some(requests, statuses)


class RequestCall(InlineCoroutine):
    """The coroutine of a method of `Request`. Its first step calls ``run`` with the arguments."""

    run: "Callable[[RequestCall, Any, Any], Any]"
    requests: Any
    statuses: Any
    with_objects: bool
    """True in a lower-case form."""

    def _begin(self) -> Any:
        global last_call
        requests, statuses = self.requests, self.statuses
        self.requests = self.statuses = None
        value = self.run(self, requests, statuses)
        if self._inner is None:
            last_call = self
        return value


last_call: RequestCall | None = None
"""A finished call. The next one uses it again if nothing else refers to it."""


def request_call(
    name: str,
    run: Callable[[RequestCall, Any, Any], Any],
    requests: Any,
    statuses: Any,
    with_objects: bool,
) -> RequestCall:
    """The coroutine that does ``run`` when it is awaited."""
    global last_call
    call, last_call = last_call, None
    if call is None or objects.references(call) != 1:
        call = RequestCall.__new__(RequestCall)
        call._setup(name)
    call._name, call._awaited, call._started = name, False, False
    call.run = run
    call.requests, call.statuses, call.with_objects = requests, statuses, with_objects
    return call


def request_for(operation: Operation) -> Request:
    """``Request(operation)``, without the cost of a general call."""
    request = Request.__new__(Request)
    request._hold(operation)
    return request


async def after_yield(operation: Operation) -> Request:
    """Let the event loop run, then return the request. Cancelling this cancels the operation."""
    try:
        await asyncio.sleep(0)
    except asyncio.CancelledError:
        await operation.give_up()
        raise
    operation.engine.just_resumed = True
    return request_for(operation)


async def request_of(operation: Operation) -> Request:
    """The request for a call that has started ``operation``, after a yield if one is due."""
    return await after_yield(operation) if operation.engine.must_yield() else request_for(operation)


def check_requests(requests: Any, statuses: Any) -> Requests:
    """The requests as a tuple, which no callback can change, or an argument error."""
    usual = type(requests) is list or type(requests) is tuple
    if not usual and (isinstance(requests, Request) or not isinstance(requests, Iterable)):
        raise_not_requests([requests], f"give a list of requests, not a {type(requests).__name__}")
    checked = tuple(requests)
    for request in checked:
        if not isinstance(request, Request):
            raise_not_requests(checked, f"{request!r} is not a Request")
    if statuses is not None:
        if not isinstance(statuses, (list, tuple)):
            raise ArgumentTypeError(f"statuses={statuses!r}; give a list, or None")
        for status in statuses:
            check_status(status)
    return checked


def raise_not_requests(given: Iterable[Any], complaint: str) -> None:
    """Raise for something that is not a request, and most often is a forgotten ``await``."""
    coroutines = [each for each in given if asyncio.iscoroutine(each)]
    for coroutine in coroutines:
        coroutine.close()
    if coroutines:
        complaint = "got a coroutine where a Request belongs; write `await comm.isend(...)`"
    raise ArgumentTypeError(complaint, ErrorClass.REQUEST)


# Looking at requests


def poll_once(operation: Operation) -> None:
    """The poll of a ``Test``."""
    operation.engine.poll_now()


def polled(requests: Any, statuses: Any) -> Requests:
    """`check_requests`, and poll once if any of them is pending."""
    checked = check_requests(requests, statuses)
    for request in checked:
        operation = request._pending()
        if operation is not None:
            poll_once(operation)
            break
    return checked


def all_finished(requests: Requests) -> bool:
    """True if there is nothing more to wait for: all are done, or a peer is lost."""
    pending = False
    for request in requests:
        operation = request._operation
        if request._active and operation is not None:
            if not operation.done:
                pending = True
            elif operation.error is not None and not isinstance(operation.error, MessageError):
                return True
    return not pending


def first_done(requests: Requests) -> int:
    """The index of the first active request that is done, or ``NONE_DONE`` or ``NONE_ACTIVE``."""
    otherwise = NONE_ACTIVE
    for index, request in enumerate(requests):
        if request._active:
            if request._operation is None or request._operation.done:
                return index
            otherwise = NONE_DONE
    return otherwise


def all_done(requests: Requests) -> list[int] | None:
    """The indices of the active requests that are done, or None if none is active."""
    indices = []
    any_active = False
    for index, request in enumerate(requests):
        if request._active:
            any_active = True
            if request._operation is None or request._operation.done:
                indices.append(index)
    return indices if any_active else None


def chosen(requests: Requests, indices: list[int]) -> Requests:
    """The requests at ``indices``."""
    return tuple([requests[index] for index in indices])


def engine_of(requests: Requests) -> ProgressEngine | None:
    """The engine of the last request that is not null."""
    for request in reversed(requests):
        if request._operation is not None:
            return request._operation.engine
    return None


def active_operations(requests: Requests) -> list[Any]:
    """The operations that have not been reported."""
    return [request._operation for request in requests if request._active]


# Waiting. After False from a function that polls inline, the task must yield.


def all_ready(requests: Requests) -> bool:
    """Poll inline until all are done."""
    timed = False
    for request in reversed(requests):  # the polls for the last one usually complete the others
        operation = request._operation
        if request._active and operation is not None and not operation.done:
            if not operation.ready():
                return False
            timed = True
    engine = None if timed else engine_of(requests)
    return timed or (engine is not None and not engine.must_yield())


def first_ready(requests: Requests, read_on: bool) -> int:
    """Poll inline until `first_done` is not ``NONE_DONE``. That result stands for False.

    With ``read_on``, a poll that has completed one request also reads what else has arrived.
    """
    engine = engine_of(requests)
    while engine is not None and not engine.must_yield():
        index = first_done(requests)
        if index != NONE_DONE:
            return index
        engine.any_operation.done = False
        if not (engine.poll_for(engine.any_operation) or engine.run_postponed()):
            break
        if read_on and len(requests) > 2:
            engine.poll(POLL_IN)
    return NONE_DONE


async def until_all(requests: Requests) -> None:
    """Yield at least once, until `all_finished`."""
    operations = active_operations(requests)
    if not operations:
        await asyncio.sleep(0)
    while operations:
        await WaitSet(operations, len(operations)).wait()
        operations = [] if all_finished(requests) else active_operations(requests)


async def until_some(requests: Requests) -> None:
    """Yield at least once, until an active request is done or none is active."""
    operations = active_operations(requests)
    if not operations:
        await asyncio.sleep(0)
    while operations:
        await WaitSet(operations, 1).wait()
        operations = active_operations(requests) if first_done(requests) == NONE_DONE else []


def await_one(call: RequestCall, given: Any, unused: None) -> Any:
    """The first step of ``await request``."""
    request: Request = given
    operation = request._operation
    if operation is None:
        call._inner = asyncio.sleep(0)  # a null request has no engine whose budget it could share
    elif operation.ready():
        return take_result(request)
    else:
        call._inner = await_later(request, operation)
    return None


async def await_later(request: Request, operation: Operation) -> Any:
    """The rest of `await_one`."""
    await operation.wait()
    return take_result(request)


def take_result(request: Request) -> Any:
    """What ``await`` gives for a request that is done."""
    request._active = False
    return request._take(None)


def wait_one(call: RequestCall, given: Any, status: Any) -> Any:
    """The first step of `Request.Wait`."""
    if status is not None:
        check_status(status)
    request: Request = given
    operation = request._operation
    if operation is None or not (
        operation.ready() if request._active else not operation.engine.must_yield()
    ):
        call._inner = wait_one_later(request, status, call.with_objects)
        return None
    value = request._report(status)
    return value if call.with_objects else True


async def wait_one_later(request: Request, status: Status | None, with_objects: bool) -> Any:
    """The rest of `wait_one`."""
    await until_all((request,))
    value = report_at((request,), 0, status)
    return value if with_objects else True


def wait_all(call: RequestCall, given: Any, statuses: Any) -> Any:
    """The first step of `Request.Waitall`."""
    requests = check_requests(given, statuses)
    if all_ready(requests):
        return report_all(requests, statuses, call.with_objects)
    call._inner = wait_all_later(requests, statuses, call.with_objects)
    return None


async def wait_all_later(requests: Requests, statuses: Statuses, with_objects: bool) -> Any:
    """The rest of `wait_all`."""
    await until_all(requests)
    return report_all(requests, statuses, with_objects)


def wait_any(call: RequestCall, given: Any, status: Any) -> Any:
    """The first step of `Request.Waitany`."""
    check_status(status)
    requests = check_requests(given, None)
    index = first_ready(requests, False)
    if index != NONE_DONE:
        return report_any(requests, index, status, call.with_objects)
    call._inner = wait_any_later(requests, status, call.with_objects)
    return None


async def wait_any_later(requests: Requests, status: Status | None, with_objects: bool) -> Any:
    """The rest of `wait_any`."""
    await until_some(requests)
    return report_any(requests, first_done(requests), status, with_objects)


def wait_some(call: RequestCall, given: Any, statuses: Any) -> Any:
    """The first step of `Request.Waitsome`."""
    requests = check_requests(given, statuses)
    if first_ready(requests, True) != NONE_DONE:
        return report_some(requests, statuses, call.with_objects)
    call._inner = wait_some_later(requests, statuses, call.with_objects)
    return None


async def wait_some_later(requests: Requests, statuses: Statuses, with_objects: bool) -> Any:
    """The rest of `wait_some`."""
    await until_some(requests)
    return report_some(requests, statuses, with_objects)


# Reporting


def grown(statuses: Statuses, count: int) -> list[Any] | None:
    """At least ``count`` statuses to fill, added to the caller's list as needed."""
    if statuses is None:
        return None
    if isinstance(statuses, list) and len(statuses) < count:
        statuses.extend([Status() for _ in range(count - len(statuses))])
    if type(statuses) is list:
        return statuses
    return [*statuses, *[None] * (count - len(statuses))]


def describe_each(requests: Requests, statuses: Statuses) -> None:
    """Fill the statuses without reporting."""
    targets = grown(statuses, len(requests))
    if targets is not None:
        for index, request in enumerate(requests):
            request._describe(targets[index])


def report_all(requests: Requests, statuses: Statuses, with_objects: bool) -> Any:
    """Report all that are done, and return their objects, or else True.

    If one failed, raise its error and leave the others active.
    """
    targets = grown(statuses, len(requests))
    for index, request in enumerate(requests):
        operation = request._operation
        if request._active and operation is not None and operation.failed():
            describe_each(requests, statuses)
            request._report(None if targets is None else targets[index])
    values: list[Any] | None = [] if with_objects else None
    for index, request in enumerate(requests):
        value = request._report(None if targets is None else targets[index])
        if values is not None:
            values.append(value)
    return True if values is None else values


def shown_index(index: int) -> int:
    """What the caller is told for a result of `first_done`."""
    return UNDEFINED if index < 0 else index


def report_at(requests: Requests, index: int, status: Status | None) -> Any:
    """Report the request that `first_done` found, and return its object."""
    if index >= 0:
        request: Request = requests[index]
        return request._report(status)
    if index == NONE_ACTIVE and status is not None:
        status._reset(False)
    return None


def report_any(requests: Requests, index: int, status: Status | None, with_objects: bool) -> Any:
    """The answer of `Request.waitany` or `Request.Waitany`."""
    value = report_at(requests, index, status)
    return (shown_index(index), value) if with_objects else shown_index(index)


def report_some(requests: Requests, statuses: Statuses, with_objects: bool) -> Any:
    """The answer of `Request.testsome` or `Request.Testsome`."""
    indices = all_done(requests)
    values: Any = None
    if indices:
        values = report_all(chosen(requests, indices), statuses, with_objects)
    elif indices is not None:
        values = []
    return (indices, values) if with_objects else indices


REQUEST_NULL = Request()
