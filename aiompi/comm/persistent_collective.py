"""Persistent collectives: the call that makes one, and its starts.

The init call runs the plan of the ordinary collective only as far as its schedule and its data. It
then compares the ranks' fingerprints in a barrier. Each start is a new `Call` over that schedule
and data. Ranks may start their requests in different orders, so each request numbers its starts
with a counter of its own, as a tag does.
"""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from aiompi.collectives.algorithms.alltoall import direct
from aiompi.collectives.call import Call
from aiompi.collectives.data import Data, buffer_data, private_buffer
from aiompi.collectives.fingerprint import KIND, NO_OP, NO_ROOT, OP_SHIFT, ROOT_SHIFT
from aiompi.collectives.identity import TagCounter
from aiompi.collectives.plans.base import name_call, plan_for
from aiompi.collectives.schedule import NOTHING_TO_DO, WAIT, Schedule
from aiompi.collectives.schedule_cache import COLLECTIVES
from aiompi.comm.base import CommBase
from aiompi.comm.info import hints_of
from aiompi.comm.persistent import PersistentCall, Prequest
from aiompi.core.context_table import RankExtension, derive_id
from aiompi.core.operation import Operation
from aiompi.core.rank import Rank
from aiompi.core.scopes import current_scope
from aiompi.datatypes.base import DatatypeBase
from aiompi.datatypes.device import DeviceArrayError
from aiompi.errors import ArgumentValueError, ErrorClass, MPIError
from aiompi.ops.op import Op

REMEMBERED_COUNTERS = 64


class FreedCounters(RankExtension):
    """The counters of a rank's freed requests. The latest stay, for messages that come late."""

    def __init__(self) -> None:
        self.entries: deque[tuple[dict[int, TagCounter], int]] = deque()
        """A table's ``by_key``, and a key in it. Any thread may add."""

    def remove_old(self) -> None:
        """Never call it from a finalizer."""
        while len(self.entries) > REMEMBERED_COUNTERS:
            by_key, key = self.entries.popleft()
            del by_key[key]


class PersistentCollective(PersistentCall):
    """The arguments of a collective, and what its plan has made of them."""

    def __init__(self, comm: CommBase, kind: int, arguments: list[Any]) -> None:
        self.comm, self.kind = comm, kind
        self.arguments = (*arguments, *[None] * (4 - len(arguments)))
        self.freed: FreedCounters | None = None
        self.last: Call | None = None
        """The latest start."""
        self.is_prepared = True
        """Whether the next start can do without the plan."""

    def _prepare(self, call: Call) -> tuple[Any, ...]:
        first, second, third, fourth = self.arguments
        call.checks_only = True
        plan_for(self.kind).run(call, first, second, third, fourth)
        prepared, call.prepared, call.checks_only = call.prepared, None, False
        assert prepared is not None
        self.schedule: Schedule = prepared[1]
        self.data: Data = prepared[2]
        self.count: int = prepared[5]
        self.next_round: Callable[[Call], None] | None = prepared[7]
        self.exact_element = call.identity.exact_element
        # A partial holds the state of a round.
        self.repeatable = self.data.is_repeatable() and type(self.next_round) is not partial
        return prepared

    def compare(self, call: Call) -> None:
        """Begin the init call as a barrier that has the fingerprint of the collective."""
        self.name, self.table, self.user_tag = call.name, call.table, call.identity.user_tag
        self.root, self.op = self._prepare(call)[3:5]
        data, empty = buffer_data(), private_buffer(0, self.data.element)
        data.setup(empty, empty, call.context.slice_size)
        data.unit = 0
        call.next_round = None
        call.make_result = partial(self._make_request, call.identity)
        schedule = Schedule(self._barrier_steps(call), self.schedule.algorithm, False)
        call.begin(self.kind, schedule, data, self.root, self.op, self.count)
        # These fields now include the hash of a user's function, which no start computes again.
        self.op = call.identity.detail >> OP_SHIFT & NO_OP
        self.root = call.identity.detail >> ROOT_SHIFT & NO_ROOT

    def _barrier_steps(self, call: Call) -> Any:
        if not call.context.between_groups or (
            self.root < 0 and self.schedule is not NOTHING_TO_DO
        ):
            return call.short_schedule(COLLECTIVES.index("barrier"), -1, 0, True, False).steps
        # The ranks that give PROC_NULL know neither the root nor the count, so they take no part.
        if self.root < 0:
            return []
        if self.root != call.rank:
            return direct([(self.root, 0)], [(self.root, 0)])
        others = [(rank, 0) for rank in call.context.other_group]
        return [*direct(others, []), WAIT, *direct([], others)]

    def _make_request(self, identity: Any, nothing: None) -> Prequest:
        key = derive_id(identity.counter.key, identity.serial) >> 1
        self.counter = self.table.by_key[key] = TagCounter(key, key)
        owner = Rank.of(self.table.context)
        freed = owner.extension(FreedCounters)
        if freed is None:
            freed = owner.extensions[FreedCounters] = FreedCounters()
        freed.remove_old()
        self.freed = freed
        return Prequest(self)

    def __del__(self) -> None:
        if self.freed is not None:
            self.freed.entries.append((self.table.by_key, self.counter.key))

    def describe(self) -> str:
        return f"{self.name}(tag={self.user_tag!r}) on rank {self.table.context.rank}"

    def _new_call(self) -> Call:
        context = self.comm._here()
        if context is not self.table.context and context.both is not self.table.context:
            raise ArgumentValueError(
                f"Start: {self.describe()} belongs to a job that this rank has left",
                ErrorClass.REQUEST,
            )
        if context.peer_table.scoped and (scope := current_scope.get()) and scope.aborted:
            raise scope.refusal(self.describe())
        if self.last is not None:
            self._drop_last()
        call = self.last = self.table.new_call(self.name, self.user_tag, self.counter)
        call.as_request = True
        return call

    def start(self) -> Operation:
        call = self._new_call()
        try:
            if self.is_prepared:
                call.next_round, call.identity.exact_element = self.next_round, self.exact_element
            else:
                self._prepare(call)
                call.identity.function = None
            call.begin(self.kind, self.schedule, self.data, self.root, self.op, self.count)
        except BaseException as error:
            call.abort(error)
        return call

    def _drop_last(self) -> None:
        last, self.last = self.last, None
        assert last is not None
        # A call that has not succeeded may have left the data in any state, or may still use it.
        succeeded = last.done and last.error is None and not last.cancelled
        self.is_prepared = succeeded and self.repeatable
        if succeeded and last.consumed:
            last._keep()


class DeviceCollective(PersistentCollective):
    """One with device arrays. Each start is planned anew, since it waits for their producers."""

    def start(self) -> Operation:
        from aiompi.collectives.device import start_staged

        return start_staged(self._new_call(), plan_for(self.kind), self.arguments)


def plan_init(
    call: Call, comm: CommBase, kind: str, info: Any, specs: Iterable[Any], others: Iterable[Any]
) -> None:
    """The plan of an init call. Those of its collective's plan are ``specs``, then ``others``."""
    try:
        hints_of(info, "info")
    except MPIError as error:
        name_call(call, error)
        raise
    arguments = [*map(_pinned_spec, specs), *map(_pinned, others)]
    try:
        PersistentCollective(comm, KIND[kind], arguments).compare(call)
    except DeviceArrayError:
        from aiompi.datatypes.cuda.buffer import Staging

        staged = DeviceCollective(comm, KIND[kind], arguments)
        with Staging():
            staged.compare(call)


def _pinned_spec(spec: Any) -> Any:
    """`_pinned` for a buffer spec, whose memory is not copied."""
    if isinstance(spec, list | tuple):
        return [*map(_pinned_spec, spec[:1]), *map(_pinned, spec[1:])]
    if isinstance(spec, np.ndarray):
        return spec.view(np.ndarray)  # the program may assign to its shape
    return memoryview(spec) if isinstance(spec, bytearray | memoryview) else spec


def _pinned(value: Any) -> Any:
    """A copy of an argument, which no later change or ``Free`` affects."""
    if isinstance(value, DatatypeBase):
        return value._on(value._definition)
    if isinstance(value, Op):
        return Op(value)
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, str) or not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0:
        return value
    items = list(map(_pinned, value))
    return tuple(items) if isinstance(value, tuple) else items
