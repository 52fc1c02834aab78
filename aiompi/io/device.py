"""File accesses on device arrays. The usual access runs over the mirror."""

from typing import Any

from aiompi.core.device_task import DeviceTask, while_true
from aiompi.io.operation import FileOperation, Steps, wait_for


async def staged(operation: FileOperation, buffer: Any, access: Steps) -> None:
    """Run ``access``: after a copy from the `DeviceBuffer`, or before a copy to it."""

    async def copy(steps: Any) -> None:
        await wait_for(DeviceTask(operation, while_true(lambda: not operation.cancelled, steps)))

    try:
        if not buffer.writable:
            await copy(buffer.load())
        await access  # even if it is cancelled, since other ranks may need this one's part
    finally:
        access.close()
    if buffer.writable and not operation.cancelled:
        operation.busy = True
        await copy(buffer.store(buffer.host, operation.count))
        await wait_for(DeviceTask(operation, buffer.drain()))
