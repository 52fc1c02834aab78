"""mpi4py's ``MPI`` module, with mpi4py's behaviour: ``import aiompi.blocking as MPI``.

Importing it joins the job. The names are those of `aiompi`, made blocking by `derive`.
"""

import sys as _sys

# `python -m aiompi.blocking` imports this package before the program can set `mpi4py.rc`.
if not (_sys.argv[:1] == ["-m"] and _sys.orig_argv[-len(_sys.argv)].removeprefix("-m") == __name__):
    from aiompi.blocking import environment as _environment
    from aiompi.blocking import namespace as _namespace

    __all__ = _namespace.PUBLIC
    globals().update(_namespace.loaded_at_import())

    def __getattr__(name: str) -> object:
        return globals().setdefault(name, _namespace.find(name))

    def __dir__() -> list[str]:
        return sorted({*__all__, *(name for name in globals() if name[0] == "_")})

    _environment.start()
