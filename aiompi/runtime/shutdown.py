"""`leave_last`: stay in the job until the program's ``atexit`` handlers and finalizers have run.

The interpreter ends in these steps, and this module acts in three of them:

1. It calls the ``atexit`` handlers, and then drops them: `AfterHandlers`.
2. It stops the other threads, switches off ``import``, and empties `sys.modules`: `ImportKeeper`.
3. It collects garbage, which finalizes the globals of most of the program's modules.
4. It clears the modules that are still alive, the last imported first: `DeferredLeave`.
"""

import atexit
import functools
import os
import sys
from types import ModuleType
from typing import Any

from aiompi import bootstrap
from aiompi.bootstrap.exit import ends_in_exception
from aiompi.leaf import lock
from aiompi.runtime.session import Session, leave_at_exit

NEEDED = {"aiompi", "numpy", "msgpack", "uvloop", *sys.stdlib_module_names} - {"__main__"}
"""The packages that calls use. They stay whole until the rank has left."""
IMPORT_STATE = "path", "meta_path", "path_hooks", "path_importer_cache"


@functools.cache
def leave_last() -> None:
    """Leave the job as late as MPI libraries do. Call it after the rank has joined."""
    atexit.unregister(leave_at_exit)
    atexit.unregister(bootstrap.current()._at_exit)
    atexit.register(AfterHandlers(DeferredLeave()).before_earlier_handlers)


class DeferredLeave:
    """Leaves the job when it is called, or else when it is dropped."""

    def __init__(self) -> None:
        self.launcher: bootstrap.Bootstrap | None = bootstrap.current()
        self.process = os.getpid()

    def __call__(self) -> None:
        launcher, self.launcher = self.launcher, None
        if launcher is not None:
            try:
                leave_at_exit()
            finally:
                if self.process == os.getpid():
                    launcher._at_exit()

    __del__ = __call__


class AfterHandlers:
    """Only ``atexit`` refers to it, so it is dropped when all handlers have run."""

    def __init__(self, leave: DeferredLeave) -> None:
        self.leave = leave
        self.is_exiting = False

    def before_earlier_handlers(self) -> None:
        """After an uncaught exception, the other ranks must not wait for this one any longer."""
        self.is_exiting = True
        if ends_in_exception():
            self.leave()

    def __del__(self) -> None:
        session = Session.current
        if not self.is_exiting:  # a child of `multiprocessing` has cleared the handlers
            self.leave.launcher = None
        if session is None or self.leave.launcher is None:
            return
        lock.enter()  # for good: a thread must not be stopped in the middle of a call
        session.stop_progress_thread()
        modules = sys.modules
        needed = {name: each for name, each in modules.items() if name.split(".")[0] in NEEDED}
        others = {name: modules.pop(name) for name in list(modules) if name not in needed}
        last = needed["aiompi.deferred_leave"] = ModuleType("aiompi.deferred_leave")
        vars(last)["leave"] = self.leave
        keeper: Any = ImportKeeper(needed, others)
        modules.update({last.__name__: last, **others, "aiompi.import_keeper": keeper})


class ImportKeeper:
    """Makes ``import`` work again, since aiompi loads much of itself on first use.

    It is no module, so it is dropped only when `sys.modules` is emptied. Until then it keeps the
    program's modules alive.
    """

    def __init__(self, needed: dict[str, ModuleType], others: dict[str, ModuleType]) -> None:
        self.needed, self.others = needed, others
        self.state = {name: getattr(sys, name) for name in IMPORT_STATE}

    def __del__(self) -> None:
        vars(sys).update(self.state)
        sys.modules.update(self.needed)
