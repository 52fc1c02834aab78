"""Who this process is in its job, and how it finds the other ranks.

The launcher is recognised from the environment: see `environment`. `current` claims the
launcher's descriptors and variables, once, so that the process's children don't take its rank.
A forked child is always a job of one rank.
"""

import importlib
import os
import threading

from aiompi.bootstrap.base import Bootstrap, RankExit, SingletonBootstrap
from aiompi.bootstrap.environment import JobEnvironment, claim, find_job
from aiompi.bootstrap.mpi4py_import import RealMpi4pyFinder

__all__ = ["Bootstrap", "RankExit", "SingletonBootstrap", "claim_process", "current", "identity"]

METHODS = {
    "ours": ("launcher", "LauncherBootstrap"),
    "pmi": ("pmi", "PmiBootstrap"),
    "pmix": ("pmix", "PmixBootstrap"),
    "plain": ("rendezvous", "EnvironmentBootstrap"),
    "torch": ("rendezvous", "TorchrunBootstrap"),
}

_importer = os.getpid()
_second_pmi_fd: int | None = None
_lock = threading.Lock()
_current: Bootstrap | None = None


def claim_process(second_pmi_fd: int | None = None) -> None:
    """Let this process, which our launcher has just forked, be the rank that its variables name.

    ``second_pmi_fd`` is for an MPI library that the program may load.
    """
    global _importer, _second_pmi_fd
    _importer, _second_pmi_fd = os.getpid(), second_pmi_fd


def identity() -> tuple[int, int]:
    """This process's rank and the job's size. Safe at any time, in any thread."""
    # Read first: `current` stores its instance before it removes the variables.
    job_env = _find_job() if _current is None else None
    if _current is not None or (job_env and not job_env.size):
        return current().rank, current().size
    return (job_env.rank, job_env.size) if job_env else (0, 1)


def current() -> Bootstrap:
    """The process's one `Bootstrap`, made on the first call."""
    global _current
    with _lock:
        if _current is None:
            job_env = _find_job()
            if job_env is None:
                _current = SingletonBootstrap()
            else:
                _current = _create(job_env)
                if _current.size > 1:
                    RealMpi4pyFinder(_current.rank, _current.size, _second_pmi_fd).install()
                claim(os.environ)
            os.register_at_fork(after_in_child=_forget)
        return _current


def _create(job_env: JobEnvironment) -> Bootstrap:
    # Found by name, since a rank needs only one of them.
    module, name = METHODS[job_env.method]
    made: Bootstrap = getattr(importlib.import_module(f"{__name__}.{module}"), name)(job_env)
    return made


def _find_job() -> JobEnvironment | None:
    return find_job(os.environ) if os.getpid() == _importer else None


def _forget() -> None:
    """Detach a forked child from its parent's job."""
    global _current, _lock
    if _current is not None:
        _current.disown()
    _current, _lock = None, threading.Lock()
