"""Hands a forgotten ``await`` to the simulation that it happened in.

The warning filter and the hook belong to the process, so all simulations share one watch.
"""

import threading
from functools import partial
from typing import Any

from aiompi.comm.base import simulated_rank
from aiompi.runtime.forgotten import ForgottenAwaits, forgotten_call


class Watch(ForgottenAwaits):
    """Installed while any simulation runs."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._users = 0

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self.install()

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self.uninstall()

    def _catch(self, unraisable: Any) -> bool:
        member = simulated_rank.get()
        if member is None or (error := forgotten_call(unraisable)) is None:
            return False
        if not member.halted:
            # Between two turns, since the collector may have interrupted anything.
            member.run.scheduler.call_from_thread(partial(member.run.fail, error, member.number))
        return True


watch = Watch()
