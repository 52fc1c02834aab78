"""`running_loop`: this thread's running event loop, or None. ``loops.pyx`` does it faster."""

import asyncio


def running_loop() -> asyncio.AbstractEventLoop | None:
    """As ``asyncio.get_running_loop``, but None in place of an error."""
    return asyncio._get_running_loop()
