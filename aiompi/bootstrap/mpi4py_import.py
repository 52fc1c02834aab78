"""What ``import mpi4py`` gives in a rank: ours if that was asked for, or else the real one.

The real one would see a world of one rank, since we have claimed the launcher's variables. So our
launcher gives each rank a second PMI connection, on which MPICH's library can join the job.
``MPI_Init`` blocks until every rank calls it. To prevent a deadlock, the ranks first meet in a
barrier on that connection, which fails once any rank exits or joins aiompi's job instead. Then, and
with other libraries and launchers, a warning says that the world is incomplete.
"""

import ctypes
import importlib
import os
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from typing import Any

from aiompi.bootstrap.environment import PMI_FD, PMI_RANK, PMI_SIZE

SETTING = "AIOMPI_MPI4PY"
DIRECTORY = os.path.join(os.path.dirname(os.path.dirname(__file__)), "compat")
MODULE = "mpi4py.MPI"


def use_ours() -> None:
    """Let this process, and the Python processes that it starts, import our ``mpi4py``."""
    os.environ[SETTING] = "1"
    others = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if others[0] != DIRECTORY:
        os.environ["PYTHONPATH"] = os.pathsep.join([DIRECTORY, *others]).removesuffix(os.pathsep)
    # Where PYTHONPATH would have put it: after the program's own directory.
    place = 0 if sys.flags.safe_path else 1
    if sys.path[place : place + 1] != [DIRECTORY]:
        sys.path.insert(place, DIRECTORY)


def real_module() -> Any:
    """The real ``mpi4py.MPI`` if it has been imported, or else None."""
    module = sys.modules.get(MODULE)
    return module if isinstance(getattr(module, "__loader__", None), ExtensionFileLoader) else None


def _speaks_pmi(module: Any) -> bool:
    """Whether its library can use PMI-1. Open MPI can't."""
    return not hasattr(ctypes.CDLL(module.__file__), "ompi_mpi_comm_world")


class RealMpi4pyFinder:
    """Wraps the loading of the real ``mpi4py.MPI`` in a rank. ``pmi_fd`` is for its library."""

    def __init__(self, rank: int, size: int, pmi_fd: int | None) -> None:
        self._rank, self._size, self._pid = rank, size, os.getpid()
        self._pmi_fd = pmi_fd

    def install(self) -> None:
        """Check the module now if it is loaded, or else when it will be."""
        if module := real_module():
            self._check(module, PMI_FD in os.environ and _speaks_pmi(module))
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """The other finders' answer for ``mpi4py.MPI``, with its loader wrapped."""
        if name != MODULE or os.getpid() != self._pid:
            return None
        finders = (each for each in sys.meta_path if each is not self)
        spec = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        if spec is not None and isinstance(spec.loader, ExtensionFileLoader):
            run = spec.loader.exec_module
            vars(spec.loader)["exec_module"] = lambda module: self._load(run, module)
        return spec

    def _load(self, run: Any, module: Any) -> None:
        variables = {}
        if _speaks_pmi(module) and self._all_ranks_import():
            variables = {PMI_FD: self._pmi_fd, PMI_RANK: self._rank, PMI_SIZE: self._size}
        for name, value in variables.items():
            os.putenv(name, str(value))  # for the C library alone
        run(module)
        if module.Is_initialized():
            for name in variables:
                os.unsetenv(name)
        self._check(module, bool(variables))

    def _all_ranks_import(self) -> bool:
        if self._pmi_fd is None:
            return False
        pmi = importlib.import_module("aiompi.bootstrap.pmi")
        client = pmi.PmiClient(os.dup(self._pmi_fd))
        try:
            client.request("barrier_in")
            return bool(pmi.succeeded(client.reply()))
        finally:
            client.close()

    def _check(self, module: Any, has_pmi: bool) -> None:
        if module.Is_finalized():
            return
        if module.Is_initialized():
            sees_job = module.COMM_WORLD.Get_size() == self._size
        else:
            sees_job = has_pmi or "PMIX_NAMESPACE" in os.environ
        if not sees_job:
            importlib.import_module("logging").getLogger("aiompi").warning(
                "rank %d has imported the real mpi4py, whose COMM_WORLD does not have this job's "
                "%d ranks. To run mpi4py code on aiompi, use `python -m aiompi.launch --mpi4py`, "
                "or `python -m aiompi.blocking` under another launcher",
                *(self._rank, self._size),
            )
