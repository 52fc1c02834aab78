"""``_typedict`` and ``_sizeof``. They are private in mpi4py, but packages use them."""

from typing import Any

from aiompi.datatypes.datatype import Datatype

_CODES = {
    "C_BOOL": "? b1",
    "SIGNED_CHAR": "b",
    "SHORT": "h",
    "INT": "i",
    "LONG": "l",
    "LONG_LONG_INT": "q",
    "UNSIGNED_CHAR": "B",
    "UNSIGNED_SHORT": "H",
    "UNSIGNED": "I",
    "UNSIGNED_LONG": "L N P",
    "UNSIGNED_LONG_LONG": "Q",
    "INT8_T": "i1",
    "INT16_T": "i2",
    "INT32_T": "i4",
    "INT64_T": "i8 M M8 m m8",
    "UINT8_T": "u1",
    "UINT16_T": "u2 u 1u",
    "UINT32_T": "u4",
    "UINT64_T": "u8",
    "COUNT": "n",
    "AINT": "p",
    "BFLOAT16_T": "E",
    "FLOAT16_T": "e f2",
    "FLOAT": "f f4",
    "DOUBLE": "d f8",
    "LONG_DOUBLE": "g f16",
    "C_COMPLEX": "F Zf c8",
    "C_DOUBLE_COMPLEX": "D Zd c16",
    "C_LONG_DOUBLE_COMPLEX": "G Zg c32",
    "CHAR": "c a s 1s S S1",
    "WCHAR": "w 1w U U1",
}
_typedict = {
    code: Datatype._constant_named(f"MPI_{name}")
    for name, codes in _CODES.items()
    for code in codes.split()
}
"""The predefined datatype for each code of numpy and of the buffer protocol."""

_HANDLES = "Comm Datatype Errhandler Group Info Message Op Request Session Win"
_SIZES = dict.fromkeys(_HANDLES.split(), 4) | {"File": 8, "Status": 20}


def _sizeof(handle: Any) -> int:
    """Return the bytes that MPICH's C type takes, for a handle or its class.

    Raises:
        TypeError: It is neither.
    """
    for base in (handle if isinstance(handle, type) else type(handle)).__mro__:
        if base.__name__ in _SIZES and base.__module__.partition(".")[0] == "aiompi":
            return _SIZES[base.__name__]
    raise TypeError(f"_sizeof: {handle!r} is neither an MPI handle nor its class")
