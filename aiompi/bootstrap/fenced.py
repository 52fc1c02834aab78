"""What the bootstraps over PMI-1 and PMIx share: a session is one fence, with no news of peers."""

from abc import abstractmethod
from collections.abc import Callable

from aiompi.bootstrap.base import Bootstrap, Notice
from aiompi.bootstrap.ending import ends_in_exception, status_under_way
from aiompi.errors import MPIError


class Fenced(Bootstrap):
    """A session's keys carry its number, so nothing of an earlier one can be mistaken for it."""

    brings_notices = False
    _session = _exit_status = 0
    _entering = _inside = _disowned = False
    _secret = b""

    async def enter(self, card: bytes, describe_waits: Callable[[], object]) -> None:
        if self._entering or self._inside:
            raise MPIError(f"rank {self.rank} can't join the job twice at once: leave it first")
        self._entering = True
        try:
            self._secret = await self._exchange(card)
            self._inside = True
        finally:
            self._entering = False

    def secret(self) -> bytes:
        return self._secret

    def leave(self, *, clean: bool) -> None:
        self._inside = False
        self._exit_status = 0 if clean else status_under_way()

    def fileno(self) -> int | None:
        return None

    def poll(self) -> list[Notice]:
        return []

    def disown(self) -> None:
        self._disowned, self._inside = True, False

    @abstractmethod
    async def _exchange(self, card: bytes) -> bytes:
        """Publish ``card``, wait for every rank, and return the next session's secret."""

    def _status_at_exit(self) -> int:
        return 1 if ends_in_exception() else self._exit_status
