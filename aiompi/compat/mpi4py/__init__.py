"""mpi4py's package, implemented on `aiompi.blocking`.

``--mpi4py`` puts the directory above this one on ``sys.path`` and ``PYTHONPATH``. That directory
also has the metadata that `importlib.metadata` finds. The process joins its job when it imports
``mpi4py.MPI``, and not before.
"""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, cast

__version__ = "4.1.2"
__author__ = __credits__ = "aiompi"
__all__ = ["MPI"]


class Rc:
    """Options that ``mpi4py.MPI`` reads when it is imported. ``MPI4PY_RC_*`` overrides them."""

    initialize: bool = True
    threads: bool = True
    thread_level: str = "multiple"
    finalize: bool | None = None
    fast_reduce: bool = True
    recv_mprobe: bool = True
    irecv_bufsz: int = 32768
    errors: str = "exception"

    def __init__(self, **options: Any) -> None:
        self(**options)

    def __call__(self, **options: Any) -> None:
        """Set several options."""
        for name in options:
            if not hasattr(self, name):
                raise TypeError(f"unexpected argument {name!r}")
        vars(self).update(options)

    def __setattr__(self, name: str, value: Any) -> None:
        if not hasattr(self, name):
            raise TypeError(f"object has no attribute {name!r}")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return "<mpi4py.rc>"


rc = Rc()
sys.modules[f"{__name__}.rc"] = cast(Any, rc)  # for `import mpi4py.rc`


def get_include() -> str:
    """The directory of ``mpi4py/mpi4py.h``. That header only says that there is no C API."""
    return os.path.join(os.path.dirname(__file__), "include")


def get_config() -> dict[str, str]:
    """The compilers and libraries of the MPI that is in use: none."""
    return {}


def profile(name: str, *, path: Sequence[str] | None = None) -> None:
    """Warn that a PMPI profiler has no MPI library to watch."""
    warnings.warn(
        f"the profiler {name!r} is not loaded, since aiompi uses no MPI library; "
        "use the launcher's --trace or --stats",
        stacklevel=2,
    )
