# cython: binding=True
"""`Request`, with MPI's ``Wait`` and ``Test`` families on top of the future that it is.

A request is active until one of these, or ``await``, has reported it complete.
"""

import asyncio
from collections.abc import Iterable
from functools import partial
from threading import get_ident
from typing import Any

from aiompi.core.constants import UNDEFINED
from aiompi.core.futures import FutureType, RequestFuture, log_error
from aiompi.core.operation import Operation, WaitSet
from aiompi.core.status import Status, check_status
from aiompi.errors import ArgumentTypeError, ErrorClass, MessageError, MPIError

Statuses = list[Status] | tuple[Status, ...] | None


class Request(RequestFuture, FutureType):  # type: ignore[misc]  # each has `_callbacks`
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

    def _report(self, status: Status | None) -> Any:
        """Make a done request inactive. Return its object, or raise its error."""
        operation = self._operation
        if not self._active or operation is None:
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
        - A synchronous send that no receive has matched is cancelled as soon as the receiver's
          event loop runs.
        - An operation that failed because its peer left is cancelled, if nobody has taken that
          error.
        """
        if self._operation is not None:
            self._operation.withdraw()

    def Free(self) -> None:
        """Make the request inactive, and let the operation finish. An error of it is logged."""
        operation = self._operation
        if operation is not None and not self._observed:
            if operation.done:
                log_error(operation)
            else:
                operation.watch(partial(log_error, operation))
        self._active = False
        self._observed = True

    def free(self) -> None:
        """As `Free`."""
        self.Free()

    def Get_status(self, status: Status | None = None) -> bool:
        """As `Test`, but the request stays active and keeps its buffer."""
        check_status(status)
        poll([self])
        if self._pending() is not None:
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

    async def wait(self, status: Status | None = None) -> Any:
        """As `Wait`, but return the received object, or None if there is none.

        If cancelled, the operation goes on.
        """
        check_status(status)
        if not all_ready([self]):
            await until_all([self])
        return self._report(status)

    async def Wait(self, status: Status | None = None) -> bool:
        """Wait until the operation is complete or cancelled, and make the request inactive.

        Args:
            status: A `Status` to fill. It is empty for a request that is null or inactive.

        Returns:
            True.

        Raises:
            MPIError: The operation failed.

        If cancelled, the operation goes on.
        """
        await self.wait(status)
        return True

    def test(self, status: Status | None = None) -> tuple[bool, Any]:
        """As `Test`, but return the flag and the received object. `status` is as for `Wait`."""
        check_status(status)
        poll([self])
        return (True, self._report(status)) if self._pending() is None else (False, None)

    def Test(self, status: Status | None = None) -> bool:
        """Poll once. If the operation is complete, do as `Wait` does.

        Returns:
            True if the operation is complete or cancelled, or the request is inactive.
        """
        return self.test(status)[0]

    @classmethod
    async def waitall(cls, requests: Iterable["Request"], statuses: Statuses = None) -> list[Any]:
        """As `Waitall`, but return the list of received objects.

        If cancelled, the operations go on.
        """
        checked = check_requests(requests, statuses)
        if not all_ready(checked):
            await until_all(checked)
        return report_each(checked, statuses)

    @classmethod
    async def Waitall(cls, requests: Iterable["Request"], statuses: Statuses = None) -> bool:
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
        await cls.waitall(requests, statuses)
        return True

    @classmethod
    def testall(
        cls, requests: Iterable["Request"], statuses: Statuses = None
    ) -> tuple[bool, list[Any] | None]:
        """Poll once, with the arguments of `Waitall`. Return a flag, and the objects or None."""
        checked = poll(check_requests(requests, statuses))
        return (True, report_each(checked, statuses)) if all_finished(checked) else (False, None)

    @classmethod
    def Testall(cls, requests: Iterable["Request"], statuses: Statuses = None) -> bool:
        """Poll once. If all are complete, do as `Waitall` does and return True."""
        return cls.testall(requests, statuses)[0]

    @classmethod
    async def waitany(
        cls, requests: Iterable["Request"], status: Status | None = None
    ) -> tuple[int, Any]:
        """As `Waitany`, but return the index and the received object.

        If cancelled, the operations go on.
        """
        check_status(status)
        checked = check_requests(requests, None)
        index, _, value = report_first(checked, await until_some(checked), status)
        return index, value

    @classmethod
    async def Waitany(cls, requests: Iterable["Request"], status: Status | None = None) -> int:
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
        return (await cls.waitany(requests, status))[0]

    @classmethod
    def testany(
        cls, requests: Iterable["Request"], status: Status | None = None
    ) -> tuple[int, bool, Any]:
        """As `Testany`, with the arguments of `Waitany`. Return the index, flag and object."""
        check_status(status)
        checked = poll(check_requests(requests, None))
        return report_first(checked, complete(checked), status)

    @classmethod
    def Testany(
        cls, requests: Iterable["Request"], status: Status | None = None
    ) -> tuple[int, bool]:
        """Poll once. If a request is complete, do as `Waitany` does.

        Returns:
            Its index or ``UNDEFINED``, and True if one was complete or none is active.
        """
        return cls.testany(requests, status)[:2]

    @classmethod
    async def waitsome(
        cls, requests: Iterable["Request"], statuses: Statuses = None
    ) -> tuple[list[int] | None, list[Any] | None]:
        """As `Waitsome`, but return the indices and the objects, or two Nones.

        If cancelled, the operations go on.
        """
        checked = check_requests(requests, statuses)
        return report_some(checked, await until_some(checked), statuses)

    @classmethod
    async def Waitsome(
        cls, requests: Iterable["Request"], statuses: Statuses = None
    ) -> list[int] | None:
        """Wait until at least one request is complete, and make all complete ones inactive.

        The arguments and errors are those of `Waitall`. `statuses` is filled in the order of the
        indices.

        Returns:
            The indices of the complete requests, or None if no request is active.

        If cancelled, the operations go on.
        """
        return (await cls.waitsome(requests, statuses))[0]

    @classmethod
    def testsome(
        cls, requests: Iterable["Request"], statuses: Statuses = None
    ) -> tuple[list[int] | None, list[Any] | None]:
        """Poll once, with the arguments of `Waitall`. Answer as `waitsome`, or with empty lists."""
        checked = poll(check_requests(requests, statuses))
        return report_some(checked, complete(checked), statuses)

    @classmethod
    def Testsome(cls, requests: Iterable["Request"], statuses: Statuses = None) -> list[int] | None:
        """Poll once, and answer as `Waitsome` does. The list may be empty."""
        return cls.testsome(requests, statuses)[0]

    @classmethod
    def Get_status_all(cls, requests: Iterable["Request"], statuses: Statuses = None) -> bool:
        """As `Testall`, but the requests stay active."""
        checked = poll(check_requests(requests, statuses))
        if all_finished(checked):
            describe_each(checked, statuses)
        return all_finished(checked)

    @classmethod
    def Get_status_any(
        cls, requests: Iterable["Request"], status: Status | None = None
    ) -> tuple[int, bool]:
        """As `Testany`, but the requests stay active."""
        check_status(status)
        checked = poll(check_requests(requests, None))
        indices = complete(checked)
        if not indices:
            return UNDEFINED, indices is None
        describe_each([checked[indices[0]]], None if status is None else [status])
        return indices[0], True

    @classmethod
    def Get_status_some(
        cls, requests: Iterable["Request"], statuses: Statuses = None
    ) -> list[int] | None:
        """As `Testsome`, but the `requests` stay active. See `Waitall` for `statuses`."""
        checked = poll(check_requests(requests, statuses))
        indices = complete(checked)
        describe_each([checked[index] for index in indices or []], statuses)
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


def check_requests(requests: Any, statuses: Any) -> list[Request]:
    """The requests as a list, or an argument error."""
    if isinstance(requests, Request) or not isinstance(requests, Iterable):
        raise_not_requests([requests], f"give a list of requests, not a {type(requests).__name__}")
    checked = list(requests)
    for request in checked:
        if not isinstance(request, Request):
            raise_not_requests(checked, f"{request!r} is not a Request")
    if statuses is not None:
        if not isinstance(statuses, (list, tuple)):
            raise ArgumentTypeError(f"statuses={statuses!r}; give a list, or None")
        for status in statuses:
            check_status(status)
    return checked


def raise_not_requests(given: list[Any], complaint: str) -> None:
    """Raise for something that is not a request, and most often is a forgotten ``await``."""
    coroutines = [each for each in given if asyncio.iscoroutine(each)]
    for coroutine in coroutines:
        coroutine.close()
    if coroutines:
        complaint = "got a coroutine where a Request belongs; write `await comm.isend(...)`"
    raise ArgumentTypeError(complaint, ErrorClass.REQUEST)


def poll(requests: list[Request]) -> list[Request]:
    """Poll once if any of the requests is pending."""
    for request in requests:
        operation = request._pending()
        if operation is not None:
            if operation.engine.thread != get_ident():
                raise MPIError(f"{operation.describe()} can be tested only in its rank's thread")
            operation.engine.poll_now()
            break
    return requests


def all_ready(requests: list[Request]) -> bool:
    """Try to complete all inline. After False, `until_all`."""
    last = None
    for request in requests:
        operation = request._operation
        if operation is not None:
            if request._active and not operation.done and not operation.ready():
                return False
            last = operation
    return last is not None and not last.engine.must_yield()


def all_finished(requests: list[Request]) -> bool:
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


def complete(requests: list[Request]) -> list[int] | None:
    """The indices of the active requests that are done, or None if none is active."""
    indices = []
    any_active = False
    for index, request in enumerate(requests):
        if request._active:
            any_active = True
            if request._pending() is None:
                indices.append(index)
    return indices if any_active else None


def active_operations(requests: list[Request]) -> list[Any]:
    """The operations that have not been reported."""
    return [request._operation for request in requests if request._active]


async def until_all(requests: list[Request]) -> None:
    """Yield at least once, until `all_finished`."""
    if not active_operations(requests):
        await asyncio.sleep(0)
    while operations := active_operations(requests):
        await WaitSet(operations, len(operations)).wait()
        if all_finished(requests):
            break


async def until_some(requests: list[Request]) -> list[int] | None:
    """Wait until an active request is done, and return what `complete` returns."""
    while operations := active_operations(requests):
        wait_set = WaitSet(operations, 1)
        if not wait_set.ready():
            await wait_set.wait()
        if indices := complete(requests):
            return indices
    if not all_ready(requests):
        await asyncio.sleep(0)
    return None


def grown(statuses: Statuses, count: int) -> list[Any]:
    """``count`` statuses to fill, added to the caller's list as needed, or Nones."""
    if statuses is None:
        return [None] * count
    targets = statuses if isinstance(statuses, list) else list(statuses)
    targets.extend([Status() for _ in range(count - len(targets))])
    return targets


def describe_each(requests: list[Request], statuses: Statuses) -> None:
    """Fill the statuses without reporting."""
    targets = grown(statuses, len(requests))
    for index, request in enumerate(requests):
        request._describe(targets[index])


def report_each(requests: list[Request], statuses: Statuses) -> list[Any]:
    """Report all that are done. If one failed, raise its error and leave the others active."""
    targets = grown(statuses, len(requests))
    for index, request in enumerate(requests):
        operation = request._operation
        if request._active and operation is not None and operation.failed():
            describe_each(requests, statuses)
            request._report(targets[index])
    return [request._report(targets[index]) for index, request in enumerate(requests)]


def report_first(
    requests: list[Request], indices: list[int] | None, status: Status | None
) -> tuple[int, bool, Any]:
    """The answer of `Request.testany`."""
    if indices:
        request: Request = requests[indices[0]]
        return indices[0], True, request._report(status)
    if indices is None and status is not None:
        status._reset(False)
    return UNDEFINED, indices is None, None


def report_some(
    requests: list[Request], indices: list[int] | None, statuses: Statuses
) -> tuple[list[int] | None, list[Any] | None]:
    """The answer of `Request.testsome`."""
    if indices is None:
        return None, None
    return indices, report_each([requests[index] for index in indices], statuses)


REQUEST_NULL = Request()
