"""mpi4py's ``MPI`` module: the names of `aiompi.blocking`. Importing it joins the job.

An extension that needs mpi4py's C API gets an `ImportError`. C's ``import_mpi4py`` first asks this
module for ``__pyx_capi__``, and Cython's ``cimport`` for ``Datatype``.
"""

import sys as _sys
import types as _types
import typing as _typing

from aiompi import blocking as _blocking

if _typing.TYPE_CHECKING:
    from aiompi.blocking import *  # noqa: F403
else:
    globals().update(each for each in vars(_blocking).items() if not each[0].startswith("__"))

    class _Module(_types.ModuleType):
        @property
        def Datatype(self) -> type:
            caller = _sys._getframe().f_back
            if caller is not None and caller.f_code.co_name == "_call_with_frames_removed":
                raise AttributeError  # an extension is being imported: `__getattr__` decides
            return globals()["Datatype"]

        @Datatype.setter
        def Datatype(self, value: type) -> None:
            globals()["Datatype"] = value

    def __getattr__(name: str) -> _typing.Any:
        # `cimport` asks with a C string. Python code, even if compiled, has an interned name.
        if name == "__pyx_capi__" or (name == "Datatype" and _sys.intern(name) is not name):
            raise ImportError(
                "this extension module needs mpi4py's C API, and so an MPI library. aiompi "
                "provides mpi4py in this process, and has neither. Use a build of the package "
                "without MPI, or run the program with the real mpi4py, without --mpi4py",
                name=__name__,
            )
        if name == "__path__" or not hasattr(_blocking, name):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, getattr(_blocking, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *_blocking.__all__})

    _sys.modules[__name__].__class__ = _Module
