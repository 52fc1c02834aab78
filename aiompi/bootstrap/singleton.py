"""The bootstrap of a process that has no launcher: a job of one rank."""

import os
from collections.abc import Callable
from typing import NoReturn

from aiompi.bootstrap.base import SECRET_SIZE, Bootstrap, Notice
from aiompi.bootstrap.ending import exit_status, flush_output


class Singleton(Bootstrap):
    """A job of one rank. Each instance is a job of its own."""

    def __init__(self) -> None:
        self.job = f"aiompi-{os.urandom(8).hex()}"
        self.rank = 0
        self.size = self.local_size = 1
        self._card = self._secret = b""

    async def enter(self, card: bytes, describe_waits: Callable[[], object]) -> None:
        self._card, self._secret = card, os.urandom(SECRET_SIZE)

    def secret(self) -> bytes:
        return self._secret

    def card(self, rank: int) -> bytes:
        return self._card

    def host(self, rank: int) -> int:
        return 0

    def leave(self, *, clean: bool) -> None:
        """There is nobody to tell."""

    def fileno(self) -> None:
        return None

    def poll(self) -> list[Notice]:
        return []

    def abort(self, status: int) -> NoReturn:
        flush_output()
        os._exit(exit_status(status))

    def disown(self) -> None:
        """There is nothing to close."""
