"""One-sided operations whose origin buffers are device arrays. They run over the mirrors."""

from typing import Any

from aiompi.core.device_task import DeviceTask, loading
from aiompi.datatypes.arrays import native
from aiompi.datatypes.cuda.buffer import Staging
from aiompi.datatypes.decoder import parse_buffer
from aiompi.rma.arguments import RmaAccess
from aiompi.rma.op_queue import RmaOp, Steps


def staged(
    rma_op: RmaOp, access: RmaAccess, staging: Staging, move: Steps, swapped: tuple[Any, ...]
) -> Steps:
    """The steps of ``move``, with the copies around them.

    ``swapped`` is the two operands of a ``Compare_and_swap``, whose ``source`` is a copy of both.
    """
    sources = staging.on_device(staging.read, False)
    with staging:
        operands = [native(parse_buffer(spec, False)) for spec in swapped]

    def steps() -> Steps:
        task = DeviceTask(rma_op, loading(sources))
        rma_op.add_child(task)
        yield task
        for index, operand in enumerate(operands):
            assert access.source is not None
            operand.read_into(0, access.source, index * access.size, access.size)
        yield from move
        for result in staging.on_device(staging.written, True):
            yield from list(rma_op.children)
            rma_op.add_child(DeviceTask(rma_op, result.store(result.host, access.size), [result]))

    return steps()
