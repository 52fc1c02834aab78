"""`SharedLock`: as `asyncio.Lock`, for tasks of several event loops."""

import asyncio
from concurrent.futures import Future


class SharedLock:
    """Each step of its ``async with`` must hold the engine lock."""

    def __init__(self) -> None:
        self.released: Future[None] | None = None
        """Set while a task is inside."""

    async def __aenter__(self) -> None:
        while self.released is not None:
            await asyncio.wrap_future(self.released)
        self.released = Future()
        self.released.set_running_or_notify_cancel()  # so a waiter's cancellation leaves it alone

    async def __aexit__(self, *details: object) -> None:
        released, self.released = self.released, None
        if released is not None:
            released.set_result(None)
