"""C function pointers through ctypes, for use without a compiler. ``function.pyx`` shadows it."""

import ctypes
from collections.abc import Callable

import numpy as np

from aiompi.leaf.memory import Span


def address_of(memory: Span) -> int:
    """Where ``memory`` starts."""
    return int(np.frombuffer(memory.view(0, memory.nbytes), np.uint8).ctypes.data)


def word_function(address: int, count: int, returns_int: bool) -> Callable[..., int]:
    """The C function at ``address``, which takes ``count`` pointers or 64-bit numbers, 1 to 9.

    It is called with Python ints, and keeps the GIL. It returns an ``int`` or an ``ssize_t``.
    """
    result = ctypes.c_int if returns_int else ctypes.c_ssize_t
    return ctypes.PYFUNCTYPE(result, *[ctypes.c_uint64] * count)(address)
