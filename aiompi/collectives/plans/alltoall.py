"""The plans of allgathers and all-to-alls: among all ranks, between groups, and with neighbours."""

from collections.abc import Sequence
from typing import Any

from aiompi.collectives.algorithms import alltoall
from aiompi.collectives.axes import spec_shape
from aiompi.collectives.blocks import block_data
from aiompi.collectives.call import Call
from aiompi.collectives.data import LIST
from aiompi.collectives.equal_blocks import exchange_data
from aiompi.collectives.fingerprint import NO_OP
from aiompi.collectives.items import object_data
from aiompi.collectives.plans.base import Plan, is_in_place, one_for_each, parse
from aiompi.collectives.plans.block_arguments import (
    check_own_block,
    parse_blocks,
    read_blocks,
    read_single,
    run_items,
)
from aiompi.collectives.schedule import Schedule
from aiompi.core.constants import PROC_NULL
from aiompi.errors import ArgumentValueError, ErrorClass


class Partners:
    """Whom a rank hears from and sends to, in the order of its blocks, and the steps for that."""

    def __init__(
        self, sources: Sequence[int], destinations: Sequence[int], cartesian: bool
    ) -> None:
        self.sources, self.destinations = sources, destinations
        # Both neighbours in a dimension may be one rank: what it sends down comes from above.
        order = [index ^ 1 if cartesian else index for index in range(len(sources))]
        coming = [(sources[index], index) for index in order if sources[index] != PROC_NULL]
        going = [(rank, index) for index, rank in enumerate(destinations) if rank != PROC_NULL]
        self.schedule = Schedule(alltoall.direct(coming, going), 0, False)


def _partners(call: Call) -> Partners:
    """The other group, or else the neighbours."""
    context, partners = call.context, call.table.partners
    if partners is None:
        topology = None if context.properties is None else context.properties.topology
        if context.between_groups:
            partners = Partners(context.other_group, context.other_group, False)
        elif topology is not None:
            partners = Partners(topology.sources, topology.destinations, topology.cartesian)
        else:
            raise ArgumentValueError(
                f"{call.name}: the communicator has no topology; make one with Create_cart",
                ErrorClass.TOPOLOGY,
            )
        call.table.partners = partners
    typed: Partners = partners
    return typed


class Exchange(Plan):
    """A neighbourhood collective of ``(sendbuf, recvbuf)``. The others use it between groups."""

    def __init__(self, kind: str, collective: str) -> None:
        super().__init__(kind, collective)
        self.gathers = "gather" in kind

    def run(self, call: Call, sendbuf: Any, recvbuf: Any, _: Any, __: Any) -> None:
        partners, data = _partners(call), block_data(call.context, call.name)
        read_blocks(call, self, data.target, recvbuf, len(partners.sources), True)
        if self.gathers:
            read_single(call, data.source, sendbuf, False)
            data.ready(partners.sources)
            data.send_whole(sendbuf)
        else:
            read_blocks(call, self, data.source, sendbuf, len(partners.destinations), False)
            data.ready(partners.sources)
            data.send_exchanged(False)
        call.begin(self.kind, partners.schedule, data, -1, NO_OP, 0)


class Allgather(Exchange):
    """``Allgather(sendbuf, recvbuf)``."""

    def run(self, call: Call, sendbuf: Any, recvbuf: Any, _: Any, __: Any) -> None:
        size = call.context.size
        if call.context.between_groups:
            Exchange.run(self, call, sendbuf, recvbuf, None, None)
            return
        data = exchange_data()
        source = target = parse_blocks(call, data.receiving, recvbuf, size, True)
        length = target.size // size
        if not is_in_place(call, sendbuf):
            source = parse(call, data.sending, sendbuf, False)
        data.prepare(call, source, target)
        data.element = target.element
        if source is target:
            data.input_start = call.rank * length
        else:
            check_own_block(call, source.size, source.element, length, target.element)
            data.snapshot = source.overlaps(target)
        if source.shape or target.shape:
            data.for_allgather(spec_shape(sendbuf, source))
        call.run(self.kind, self.collective, data, -1, NO_OP, length, 1, True)


class Allgatherv(Exchange):
    """``Allgatherv(sendbuf, recvbuf)``."""

    def run(self, call: Call, sendbuf: Any, recvbuf: Any, _: Any, __: Any) -> None:
        context, rank = call.context, call.rank
        if context.between_groups:
            Exchange.run(self, call, sendbuf, recvbuf, None, None)
            return
        data, in_place = block_data(context, call.name), is_in_place(call, sendbuf)
        source, target = data.source, data.target
        if not in_place:
            read_single(call, source, sendbuf, False)
        read_blocks(call, self, target, recvbuf, context.size, True)
        data.ready(context.own_group)
        data.element = target.buffer.element
        if in_place:
            data.keep_in_place(rank, True)
        else:
            size, element = target.size(rank), target.element(rank)
            check_own_block(call, source.size(0), source.element(0), size, element)
            if size == 0:  # an empty array may have any dtype
                source.set_row(0, 0, 0, element)
            data.send_whole(sendbuf)
        total = data.output_size()
        schedule = call.short_schedule(self.collective, -1, total // context.size, True, True)
        call.begin(self.kind, schedule, data, -1, NO_OP, total)


class Alltoall(Exchange):
    """``Alltoall(sendbuf, recvbuf)``."""

    def run(self, call: Call, sendbuf: Any, recvbuf: Any, _: Any, __: Any) -> None:
        size = call.context.size
        if call.context.between_groups:
            Exchange.run(self, call, sendbuf, recvbuf, None, None)
            return
        data = exchange_data()
        source = target = parse_blocks(call, data.receiving, recvbuf, size, True)
        length = target.size // size
        if not is_in_place(call, sendbuf):
            source = parse_blocks(call, data.sending, sendbuf, size, False)
            check_own_block(call, source.size // size, source.element, length, target.element)
        data.prepare(call, source, target)
        data.in_place, data.snapshot = False, source is target or source.overlaps(target)
        if source.shape or target.shape:
            data.for_alltoall()
        call.run(self.kind, self.collective, data, -1, NO_OP, length, 1, True)


class Alltoallv(Exchange):
    """``Alltoallv(sendbuf, recvbuf)`` and ``Alltoallw(sendbuf, recvbuf)``."""

    def run(self, call: Call, sendbuf: Any, recvbuf: Any, _: Any, __: Any) -> None:
        context = call.context
        if context.between_groups:
            Exchange.run(self, call, sendbuf, recvbuf, None, None)
            return
        data = block_data(context, call.name)
        read_blocks(call, self, data.target, recvbuf, context.size, True)
        in_place = is_in_place(call, sendbuf)
        read_blocks(call, self, data.source, recvbuf if in_place else sendbuf, context.size, False)
        data.ready(context.own_group)
        data.snapshot |= in_place
        if in_place and data.axes is None:
            data.unchanged = call.rank
        data.send_exchanged(True)
        schedule = call.short_schedule(self.collective, -1, 0, True, True)
        run_items(call, self.kind, schedule, data, -1, context.own_group)


class ObjectExchange(Plan):
    """An allgather or an all-to-all of ``(sendobj)``."""

    def __init__(self, kind: str, collective: str) -> None:
        super().__init__(kind, collective)
        self.gathers, self.with_neighbours = "gather" in kind, kind.startswith("neighbor")

    def run(self, call: Call, value: Any, _: Any, __: Any, ___: Any) -> None:
        context = call.context
        if self.with_neighbours or context.between_groups:
            self._with_partners(call, value)
            return
        inputs = [value] if self.gathers else one_for_each(call, value, context.size)
        data = object_data(context, call.name, inputs, context.size, LIST)
        data.snapshot, data.senders = call.as_request, context.own_group
        schedule = call.short_schedule(self.collective, -1, 0, True, True)
        if self.gathers:
            call.begin(self.kind, schedule, data, -1, NO_OP, 0)
        else:
            run_items(call, self.kind, schedule, data, -1, context.own_group)

    def _with_partners(self, call: Call, value: Any) -> None:
        partners = _partners(call)
        inputs = [value] if self.gathers else one_for_each(call, value, len(partners.destinations))
        data = object_data(call.context, call.name, inputs, len(partners.sources), LIST)
        if self.gathers:
            data.inputs = inputs * len(partners.destinations)
        data.snapshot = call.as_request
        call.begin(self.kind, partners.schedule, data, -1, NO_OP, 0)


Allgather("Allgather", "allgather")
Allgatherv("Allgatherv", "allgatherv")
Alltoall("Alltoall", "alltoall")
Alltoallv("Alltoallv", "alltoallv")
Alltoallv("Alltoallw", "alltoallv")
for name in "allgather", "allgatherv", "alltoall", "alltoallv", "alltoallw":
    Exchange(f"Neighbor_{name}", "alltoallv")
for name in "allgather", "alltoall":
    ObjectExchange(name, f"{name}v")
    ObjectExchange(f"neighbor_{name}", f"{name}v")
