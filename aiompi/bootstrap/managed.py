"""The bootstrap under any process manager that speaks PMI-1, such as Hydra.

Entering costs a fixed number of round trips at any job size.
"""

import atexit
import contextlib
import os
from collections.abc import Callable, Sequence
from typing import NoReturn

from aiompi.bootstrap import placement
from aiompi.bootstrap.base import SECRET_SIZE
from aiompi.bootstrap.ending import exit_status, let_output_arrive
from aiompi.bootstrap.environment import Offer
from aiompi.bootstrap.fenced import Fenced
from aiompi.bootstrap.pmi import PmiClient, Reply, succeeded
from aiompi.errors import MPIError


class Managed(Fenced):
    """A rank that a PMI-1 process manager started."""

    job = ""
    _see_output_off = staticmethod(let_output_arrive)

    def __init__(self, offer: Offer) -> None:
        self.rank, self.size, self.local_size = offer.rank, offer.size, offer.local_size
        self._cards: dict[int, bytes] = {}
        self._hosts: Sequence[int] | None = None
        self._connect(offer)
        atexit.register(self._at_exit)

    async def renew(self, card: bytes, describe_waits: Callable[[], object]) -> None:
        self._inside = False
        try:
            await self.enter(card, describe_waits)
        finally:
            self._inside = not self._disowned

    def card(self, rank: int) -> bytes:
        if rank not in self._cards:
            self._cards[rank] = self._pmi.get(f"aiompi-{self._session}-card-{rank}")
        return self._cards[rank]

    def host(self, rank: int) -> int:
        if self._hosts is None:
            # Without a mapping, all ranks can agree only on whether there is a single host.
            unknown = [0] * self.size if self.local_size == self.size else range(self.size)
            self._hosts = self._ask_for_hosts() or unknown
        return self._hosts[rank]

    def abort(self, status: int) -> NoReturn:
        self._see_output_off()
        with contextlib.suppress(MPIError):
            self._pmi.tell("abort", exitcode=exit_status(status))
            # A manager that saw the exit before the request would choose the status itself.
            self._pmi.wait_closed(timeout=1)
        os._exit(exit_status(status))

    def disown(self) -> None:
        super().disown()
        self._pmi.close()

    def _connect(self, offer: Offer) -> None:
        self._pmi = PmiClient(offer.pmi_fd)
        self.job = self.job or self._pmi.kvsname
        if not self.local_size:  # Slurm has no variable for it
            hosts = self._hosts = self._ask_for_hosts() or range(self.size)
            self.local_size = hosts.count(hosts[self.rank])

    def _ask_for_hosts(self) -> list[int] | None:
        self._pmi.request("get", kvsname=self._pmi.kvsname, key=placement.KEY)
        reply = self._pmi.reply()
        return (
            placement.parse_mapping(reply.get("value", ""), self.size) if succeeded(reply) else None
        )

    async def _exchange(self, card: bytes) -> bytes:
        if self._pmi.owed:
            # Perhaps an abandoned barrier, which waits for peers and must not block the loop.
            await self._pmi.wait_reply()
        prefix = f"aiompi-{self._session + 1}"
        self._pmi.put(f"{prefix}-card-{self.rank}", card)
        if self.rank == 0:
            self._pmi.put(f"{prefix}-secret", os.urandom(SECRET_SIZE))
        self._pmi.request("barrier_in")
        try:
            reply = await self._pmi.wait_reply()
        except BaseException:
            self._abandon_barrier()
            raise
        if not succeeded(reply):
            raise self._barrier_error(reply)
        self._session += 1
        self._cards = {self.rank: card}
        return self._pmi.get(f"{prefix}-secret")

    def _abandon_barrier(self) -> None:
        """PMI can't take a rank out of a barrier, so the others begin this session without it."""
        self._session += 1

    def _barrier_error(self, reply: Reply) -> MPIError:
        return MPIError(f"rank {self.rank} can't join: the PMI barrier gave rc={reply['rc']}")

    def _at_exit(self) -> None:
        # After `finalize` a manager lets the other ranks run on, whatever this one's status.
        with contextlib.suppress(MPIError):
            if status := self._status_at_exit():
                self._see_output_off()
                self._pmi.tell("abort", exitcode=status)
            elif not self._pmi.owed:
                self._pmi.call("finalize")
        self.disown()
