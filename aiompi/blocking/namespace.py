"""Which names `aiompi.blocking` has, and where the value of each comes from."""

import importlib
import re
from typing import Any

import aiompi
from aiompi import _LOADED_ALONE
from aiompi.blocking import environment, exceptions, handles
from aiompi.blocking.derive import BY_NAME, CONSTANTS, blocking_form, blocking_function, wrap

AWAITED_ONLY = {"TWOCOMPLEX", "TWODOUBLE_COMPLEX", "TWODOUBLE_PRECISION", "TWOINTEGER", "TWOREAL"}
AWAITED_ONLY |= {"C_FLOAT16_COMPLEX"}
"""The constants of `aiompi` that mpi4py lacks."""
SHARED_NAME = re.compile(
    r"[A-Z][A-Z\d_]*|[A-Z][a-z]*_\w+|Wtime|Wtick|Pcontrol|get_vendor"
    r"|(Bottom|InPlace|BufferAutomatic)Type"
)
"""Matches the constants and functions that `aiompi` has from mpi4py, and not its additions."""
OWN = {
    name: getattr(environment, name)
    for name in (
        *("Init", "Init_thread", "Finalize", "Query_thread", "Alloc_mem", "Free_mem", "pickle"),
        *("ERR_ABI", "Get_error_class", "Get_abi_version", "Get_abi_info", "Get_abi_fortran_info"),
        *("_sizeof", "_handleof", "_addressof", "_typecode", "_typealign"),
        *("_comm_lock", "_comm_lock_table", "Is_initialized"),
    )
}
OWN |= {"Exception": exceptions.Exception, "memory": handles.buffer, "wrap": wrap}
ON_FIRST_USE = {"Win": "windows", "WIN_NULL": "windows", "Register_datarep": "files"}
ON_FIRST_USE |= {"File": "files", "FILE_NULL": "files"}
_SHARED = [name for name in aiompi.__all__ if SHARED_NAME.fullmatch(name)]  # type: ignore[attr-defined]
PUBLIC = sorted(
    {*_SHARED, *BY_NAME, *ON_FIRST_USE, *OWN}
    - {*AWAITED_ONLY, *(name for name in OWN if name[0] == "_")}
)

_made: dict[int, Any] = {}
"""The blocking constants, by the id of the awaited ones."""


def _constant(name: str, awaited: Any) -> Any:
    if id(awaited) not in _made:
        constant = _made[id(awaited)] = blocking_form(awaited)
        if constant is not awaited:
            CONSTANTS[name] = constant
        if isinstance(constant, aiompi.Datatype):
            constant._constant = True
    return _made[id(awaited)]


def find(name: str) -> Any:
    """The value of ``aiompi.blocking.name``."""
    if name in OWN:
        return OWN[name]
    if name == "_typedict":
        return {code: _constant(code, each) for code, each in aiompi._typedict.items()}  # type: ignore[attr-defined]
    if name not in PUBLIC:
        raise AttributeError(f"module {exceptions.MODULE!r} has no attribute {name!r}")
    if name in ON_FIRST_USE:
        module = importlib.import_module(f"{__package__}.{ON_FIRST_USE[name]}")
        if hasattr(module, name):
            return getattr(module, name)
    awaited = getattr(aiompi, name)
    if isinstance(awaited, type):
        return BY_NAME.get(name, awaited)
    return _constant(name, awaited) if name.isupper() else blocking_function(name)


def loaded_at_import() -> dict[str, Any]:
    """All the names but those that few programs need, and that would load another module."""
    early = [name for name in PUBLIC if name not in _LOADED_ALONE or name == "SESSION_NULL"]
    return {name: find(name) for name in early} | OWN
