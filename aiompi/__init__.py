"""MPI for asyncio: mpi4py's names, plus ``await``.

The names are loaded on first use, so that the launcher and the pytest plugin, which live in this
package too, start without numpy.
"""

import gc
import importlib.machinery
import sys
from typing import TYPE_CHECKING, Any

from aiompi.leaf import library as _library

__version__ = "0.2.0"

# Few ranks need these, and each would pay for their imports.
_LOADED_ALONE = {
    "Compute_dims": "aiompi.comm.topology.cartesian",
    "Grequest": "aiompi.comm.generalized_request",
    "checkpoint": "aiompi.runtime.checkpoint",
    "request_from": "aiompi.comm.generalized_request",
    "run_ranks": "aiompi.testing.processes",
}
_LOADED_ALONE |= dict.fromkeys(
    (
        *("Win", "WIN_NULL", "LOCK_EXCLUSIVE", "LOCK_SHARED", "WIN_SEPARATE", "WIN_UNIFIED"),
        *("MODE_NOCHECK", "MODE_NOSTORE", "MODE_NOPUT", "MODE_NOPRECEDE", "MODE_NOSUCCEED"),
        *("WIN_BASE", "WIN_SIZE", "WIN_DISP_UNIT", "WIN_CREATE_FLAVOR", "WIN_FLAVOR", "WIN_MODEL"),
        *("WIN_FLAVOR_CREATE", "WIN_FLAVOR_ALLOCATE", "WIN_FLAVOR_DYNAMIC", "WIN_FLAVOR_SHARED"),
    ),
    "aiompi.rma",
)
_LOADED_ALONE |= dict.fromkeys(
    (
        *("File", "FILE_NULL", "Register_datarep", "SEEK_SET", "SEEK_CUR", "SEEK_END"),
        *("MODE_RDONLY", "MODE_WRONLY", "MODE_RDWR", "MODE_CREATE", "MODE_EXCL", "MODE_APPEND"),
        *("MODE_DELETE_ON_CLOSE", "MODE_SEQUENTIAL", "MODE_UNIQUE_OPEN"),
        *("DISPLACEMENT_CURRENT", "DISP_CUR"),
    ),
    "aiompi.io",
)
_LOADED_ALONE |= dict.fromkeys(("Pool", "PoolWorker", "QueueFullError"), "aiompi.pool")
_LOADED_ALONE |= dict.fromkeys(("Session", "SESSION_NULL"), "aiompi.runtime.mpi_sessions")
_LOADED_ALONE |= dict.fromkeys(("buffer", "memory"), "aiompi.datatypes.raw_buffer")
_LOADED_ALONE |= dict.fromkeys(("Open_port", "Close_port"), "aiompi.dynamic.ports")
_LOADED_ALONE |= dict.fromkeys(
    ("Publish_name", "Unpublish_name", "Lookup_name"), "aiompi.dynamic.names"
)


class _OldModuleFinder:
    """Finds the modules that old pickles name. Python asks it only after an import has failed."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> Any:
        if not name.startswith("aiompi."):
            return None
        return importlib.import_module("aiompi._util.pickles").find_old_module(name)


sys.meta_path.append(_OldModuleFinder)
_library.install()

if TYPE_CHECKING:
    from aiompi._api import *  # noqa: F403
else:
    # Pickles name every error here, also those that are not in `__all__`.
    from aiompi.errors import (  # noqa: F401
        ArgumentTypeError,
        ArgumentValueError,
        DeadlockError,
        MessageError,
        MismatchError,
        MPIError,
        PeerLeftError,
        ProcFailedError,
        RevokedError,
        TruncateError,
        UnsupportedError,
    )

    def __getattr__(name: str) -> Any:
        if name in _LOADED_ALONE:
            globals()[name] = getattr(importlib.import_module(_LOADED_ALONE[name]), name)
            return globals()[name]
        if name in ("_typedict", "_sizeof"):
            module = importlib.import_module("aiompi.datatypes.typedict")
            return globals().setdefault(name, getattr(module, name))
        if name in ("darray", "testing"):
            return importlib.import_module(f"aiompi.{name}")
        # `from aiompi import bootstrap` asks here before it looks for the submodule.
        if name == "__all__" or not (name.startswith("__") or _is_submodule(name)):
            api = _import_without_collecting("aiompi._api")
            loaded = vars(api).keys() & api.__all__
            globals().update({each: getattr(api, each) for each in loaded})
            globals()["__all__"] = sorted({*api.__all__, *_LOADED_ALONE})
        if name not in globals():
            raise AttributeError(f"module 'aiompi' has no attribute {name!r}")
        return globals()[name]

    def _import_without_collecting(name: str) -> Any:
        """Imports make no garbage, and looking for some is a tenth of their time."""
        enabled = gc.isenabled()
        gc.disable()
        try:
            return importlib.import_module(name)
        finally:
            if enabled:
                gc.enable()

    def _is_submodule(name: str) -> bool:
        return importlib.machinery.PathFinder.find_spec(name, globals()["__path__"]) is not None

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "darray", "testing", "__version__"]
