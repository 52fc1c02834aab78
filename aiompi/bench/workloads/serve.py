"""A rank's side of the conversation with the driver: one line of JSON each way.

A rank says hello, and then answers each command. Between commands it sleeps on the socket, and
when the driver closes that, the rank is done.
"""

import json
import os
from collections.abc import Awaitable, Callable
from typing import Any

Command = dict[str, Any]


async def serve(
    read_line: Callable[[], Awaitable[bytes]],
    write: Callable[[bytes], object],
    obey: Callable[[Command], Awaitable[object]],
) -> None:
    """Send this process's id, then reply to each command with what `obey` returns."""
    write(json.dumps(os.getpid()).encode() + b"\n")
    while line := await read_line():
        write(json.dumps(await obey(json.loads(line))).encode() + b"\n")
