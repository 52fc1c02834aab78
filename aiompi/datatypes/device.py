"""What the message path knows of device memory. `aiompi.datatypes.cuda` is loaded on first use.

The decoder knows no device array, so each goes to `aiompi.datatypes.specs`. That parses the spec
over the array's *mirror*: host memory with the same shape and strides, whose pages cost nothing
until they are used. So a spec means the same on a device, and has the same errors.

- `parse_buffer` then gives a `StagedBuffer`. A send or a receive moves that through a few chunks of
  pinned memory, and never uses the mirror's pages.
- Every other call gets a `DeviceArrayError`. If it takes device arrays, it parses its arguments
  again inside a `Staging`. It then works on the mirrors, and copies to and from them.
"""

from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

from aiompi.datatypes.buffers import Buffer
from aiompi.errors import UnsupportedError

ON_DEVICE = 16
"""The ``layout`` of a receive's `StagedBuffer`. So no message simply fits it."""
current_staging: ContextVar[Any] = ContextVar("current_staging", default=None)
sleeping_tasks: WeakSet[Any] = WeakSet()
"""Each `DeviceTask` that has waited a while for a GPU. Its rank is not deadlocked."""


class DeviceArrayError(UnsupportedError):
    """A spec has a device array, and there is no current `Staging`."""

    def __init__(self, text: str = "") -> None:
        super().__init__(text or "this call takes no GPU buffers; copy the array to the host")


class StagedBuffer(Buffer):
    """A message in device memory. Its `piece` is empty while those bytes have yet to arrive."""

    def renewed(self) -> "StagedBuffer":
        """The same bytes for another transfer, after the work that their producer has by now."""
        raise NotImplementedError


def on_host(buffer: Buffer) -> Buffer:
    """What `parse_buffer` gave, for a call that is no send or receive."""
    if isinstance(buffer, StagedBuffer):
        raise DeviceArrayError
    return buffer
