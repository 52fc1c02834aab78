"""Collectives on device arrays. The usual plan and schedule run over their mirrors."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from aiompi.collectives.blocks import BlockData
from aiompi.collectives.call import Call
from aiompi.collectives.data import Data
from aiompi.collectives.plans.base import Plan
from aiompi.core.device_task import StagedOperation, loading, storing
from aiompi.core.operation import Operation
from aiompi.core.requests import request_of
from aiompi.datatypes.buffers import Buffer, names_in_place
from aiompi.datatypes.cuda.buffer import DeviceBuffer, Staging


def start_staged(call: Call, plan: Plan, arguments: tuple[Any, ...]) -> Operation:
    """Check the arguments of a numbered call now, and begin it once its input is on the host."""
    call.as_request = call.checks_only = True
    call.polls = False
    staging = Staging()
    try:
        with staging:
            plan.run(call, arguments[0], arguments[1], arguments[2], arguments[3])
    except BaseException as error:
        call.abort(error)
    prepared, call.prepared, call.checks_only = call.prepared, None, False
    if prepared is None:
        return call
    in_place = arguments[0] is None or names_in_place(arguments[0])
    # These two leave some of the receive buffer as it is.
    keeps = in_place or "neighbor" in call.name.lower() or "exscan" in call.name.lower()
    needed = staging.on_device(_needed(staging, prepared[2], keeps), False)
    staged = StagedOperation(call.context.owner, call)
    staged.start(loading(needed), partial(_begin, call, prepared), _store(staging, prepared[2]))
    return staged


def _begin(call: Call, prepared: tuple[Any, ...]) -> None:
    try:
        call.begin(prepared[0], prepared[1], prepared[2], prepared[3], prepared[4], prepared[5])
    except BaseException as error:
        call.abort(error)


def _needed(staging: Staging, data: Data, keeps: bool) -> list[Buffer]:
    """What the call reads. Blocks along an axis may lie anywhere in their array."""
    read, written = staging.read, staging.written
    if isinstance(data, BlockData):
        blocks: BlockData = data
        if blocks.source.has_axes:
            read = [blocks.source.buffer]
        if blocks.target.has_axes:
            written = [blocks.target.buffer]
    return read + written if keeps else read


def _written(staging: Staging, data: Data) -> list[DeviceBuffer]:
    """What a call that has succeeded has written."""
    written = staging.written
    if isinstance(data, BlockData):
        blocks: BlockData = data
        if blocks.target.has_axes:
            written = []
            for index in range(blocks.target.number):
                if index != blocks.kept:
                    written.append(blocks.target.block(index))
    return staging.on_device(written, True)


def _store(staging: Staging, data: Data) -> Iterator[bool]:
    yield from storing(_written(staging, data))


async def finish_staged(operation: Operation, as_request: bool) -> Any:
    """The rest of the call's coroutine."""
    if not as_request:
        if not operation.ready():
            await operation.wait()
        return operation.result(None)
    if not isinstance(operation, StagedOperation):
        operation.check(None)  # a bad argument is raised by the call itself
    return await request_of(operation)
