"""Who this process is in its job, and how it finds the other ranks.

The launcher is recognised from the environment: see `environment`. `current` claims the
launcher's descriptors and variables, once, so that the process's children don't inherit its place.
A forked child is always a job of one rank.
"""

import importlib
import os
import threading

from aiompi.bootstrap.base import Bootstrap, RankExit, SingletonBootstrap
from aiompi.bootstrap.environment import JobEnvironment, claim, find_job

__all__ = ["Bootstrap", "RankExit", "SingletonBootstrap", "claim_process", "current", "identity"]

METHODS = {
    "ours": ("launcher", "LauncherBootstrap"),
    "pmi": ("pmi", "PmiBootstrap"),
    "pmix": ("pmix", "PmixBootstrap"),
    "plain": ("rendezvous", "EnvironmentBootstrap"),
    "torch": ("rendezvous", "TorchrunBootstrap"),
}

_importer = os.getpid()
_lock = threading.Lock()
_current: Bootstrap | None = None


def claim_process() -> None:
    """Let this process, which our launcher has just forked, take the place that it is offered."""
    global _importer
    _importer = os.getpid()


def identity() -> tuple[int, int]:
    """This process's rank and the job's size. Safe at any time, in any thread."""
    # Read first: `current` stores its instance before it removes the variables.
    offer = _offer() if _current is None else None
    if _current is not None or (offer and not offer.size):
        return current().rank, current().size
    return (offer.rank, offer.size) if offer else (0, 1)


def current() -> Bootstrap:
    """The process's one link to its launcher, made on the first call."""
    global _current
    with _lock:
        if _current is None:
            offer = _offer()
            if offer is None:
                _current = SingletonBootstrap()
            else:
                _current = _accept(offer)
                claim(os.environ)
            os.register_at_fork(after_in_child=_forget)
        return _current


def _accept(offer: JobEnvironment) -> Bootstrap:
    # Found by name, since a rank needs only one of them.
    module, name = METHODS[offer.method]
    link: Bootstrap = getattr(importlib.import_module(f"{__name__}.{module}"), name)(offer)
    return link


def _offer() -> JobEnvironment | None:
    return find_job(os.environ) if os.getpid() == _importer else None


def _forget() -> None:
    """Make a forked child a stranger to its parent's job."""
    global _current, _lock
    if _current is not None:
        _current.disown()
    _current, _lock = None, threading.Lock()
