"""Asks, before a connection is made or taken, whether this process can see it through.

A handshake that ran out of descriptors halfway would look like a death to the other end.
"""

import os

NEEDED = 4
"""The most that one handshake holds at once."""
RETRY_INTERVAL = 0.05


def shortage(descriptor: int) -> str | None:
    """Why no connection can be made now, if that is so. ``descriptor`` is any open one."""
    copies = []
    try:
        for _ in range(NEEDED):
            copies.append(os.dup(descriptor))
    except OSError as error:
        return f"{error.strerror}; close some, or raise `ulimit -n`"
    finally:
        for copy in copies:
            os.close(copy)
    return None
