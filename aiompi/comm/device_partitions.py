"""Partitioned sends and receives of device arrays."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from aiompi.comm.base import CommBase
from aiompi.comm.partitioned import ReceiveChannel, SendChannel
from aiompi.core.device_task import DeviceTask, StagedOperation
from aiompi.core.operation import Operation
from aiompi.datatypes.cuda.buffer import DeviceBuffer, Staging
from aiompi.errors import ErrorClass, MPIError


class DeviceSendChannel(SendChannel):
    """A ready partition is sent as any device buffer is, after the producer's work up to then."""

    def __init__(self, comm: CommBase, *arguments: Any) -> None:
        with Staging(pipelined=True) as staging:
            SendChannel.__init__(self, comm, *arguments)
        if self.buffer.size:
            self.buffer = staging.on_device([self.buffer], False)[0]


class DeviceReceiveChannel(ReceiveChannel):
    """A partition goes from the mirror to the device when ``Parrived`` finds it, or at the end."""

    def __init__(self, comm: CommBase, *arguments: Any) -> None:
        with Staging() as staging:
            ReceiveChannel.__init__(self, comm, *arguments)
        self.whole: Any = staging.on_device([self.buffer], True)[0] if self.buffer.size else None
        self.stores: dict[int, DeviceTask] = {}
        """By partition, in this start."""

    def start(self) -> Operation:
        if self.whole is None:
            return ReceiveChannel.start(self)
        self.whole.source.export_again()
        staged = DevicePartitionedReceive(self.parent.owner, ReceiveChannel.start(self))
        stores = self.stores = staged.stores = {}
        staged.start(iter(()), None, self._store_rest(stores))
        return staged

    def _part(self, first: int, stop: int) -> DeviceBuffer:
        size, host = self.partition_size, self.whole.host
        part = host.window(first * size, (stop - first) * size, host.element)
        return DeviceBuffer(self.whole.source, part, True)

    def _store_rest(self, stores: dict[int, DeviceTask]) -> Iterator[bool]:
        """The program may have changed a partition that has arrived, so each is stored once."""
        first = 0
        for stop in [*sorted(stores), self.partitions]:
            if first < stop:
                part = self._part(first, stop)
                yield from part.store(part.host, part.size)
            first = stop + 1
        for task in stores.values():
            while not task.done:
                yield False
            task.check(None)

    def has_arrived(self, operation: Operation | None, partition: Any) -> bool:
        staged: Any = operation
        if staged is None or self.whole is None:
            return ReceiveChannel.has_arrived(self, operation, partition)
        if not ReceiveChannel.has_arrived(self, staged.inner, partition):
            return False
        index = self._index("Parrived", partition)
        if not (staged.inner.done or index in self.stores):
            part = self._part(index, index + 1)
            self.stores[index] = DeviceTask(staged, part.store(part.host, part.size), [part])
        awaited = self.stores.get(index, staged)
        if not awaited.done:
            awaited.engine.poll_now()
        if awaited.cancelled:
            raise MPIError(f"Parrived: {self.describe()} was cancelled", ErrorClass.REQUEST)
        if awaited.done:
            awaited.check(None)
        return bool(awaited.done)


class DevicePartitionedReceive(StagedOperation):
    """If it fails or is cancelled, it waits for the ``stores`` of single partitions to stop."""

    stores: dict[int, DeviceTask]

    def child_finished(self, child: Operation) -> None:
        if child.cancelled or child.error is not None:
            for task in self.stores.values():
                if task.cancel() and not task.done:
                    task.watch(partial(self.child_finished, child))
                    return
        StagedOperation.child_finished(self, child)
