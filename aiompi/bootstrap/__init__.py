"""Who this process is in its job, and how it finds the other ranks.

The launcher is recognised from the environment: ours, then any that offers ``PMI_FD``, else
none. `current` claims the launcher's descriptors and variables, once, so that the process's
children don't inherit its place. A forked child is always a job of one rank.
"""

import os
import threading

from aiompi.bootstrap.base import Bootstrap, Notice
from aiompi.bootstrap.environment import VARIABLES, Offer, find_offer
from aiompi.bootstrap.singleton import Singleton

__all__ = ["Bootstrap", "Notice", "Singleton", "claim_process", "current", "identity"]

_importer = os.getpid()
_lock = threading.Lock()
_current: Bootstrap | None = None


def claim_process() -> None:
    """Let this process, which our launcher has just forked, take the place that it is offered."""
    global _importer
    _importer = os.getpid()


def identity() -> tuple[int, int]:
    """This process's rank and the job's size. Safe at any time, in any thread; changes nothing."""
    # Read first: `current` stores its instance before it removes the variables.
    offer = _offer()
    if _current is not None:
        return _current.rank, _current.size
    return (offer.rank, offer.size) if offer else (0, 1)


def current() -> Bootstrap:
    """The process's one link to its launcher, made on the first call."""
    global _current
    with _lock:
        if _current is None:
            offer = _offer()
            if offer is None:
                _current = Singleton()
            else:
                _current = _accept(offer)
                for variable in VARIABLES:
                    os.environ.pop(variable, None)
            os.register_at_fork(after_in_child=_forget)
        return _current


def _accept(offer: Offer) -> Bootstrap:
    # Not at the top: a job of one rank needs neither.
    from aiompi.bootstrap.managed import Managed
    from aiompi.bootstrap.supervised import Supervised

    return Managed(offer) if offer.control_fd is None else Supervised(offer)


def _offer() -> Offer | None:
    return find_offer(os.environ) if os.getpid() == _importer else None


def _forget() -> None:
    """Make a forked child a stranger to its parent's job."""
    global _current, _lock
    if _current is not None:
        _current.disown()
    _current, _lock = None, threading.Lock()
