"""Lies to the leaf about its memory, to prove that the sanitizers are watching the leaf's code."""

import ctypes
import sys

import numpy as np

from aiompi.leaf.memory import Span, find_kernel


def span_at(address: int, nbytes: int) -> Span:
    return Span((ctypes.c_char * nbytes).from_address(address))


def overrun() -> None:
    block = np.zeros(2048, np.uint8)
    span = span_at(block.ctypes.data, block.nbytes + 8)
    span.combine(0, span, 0, span, 0, span.nbytes, find_kernel("add", "i", 8))


def wraparound() -> None:
    Span().narrow(span_at(2**64 - 8, 64), 16, 8)


{"overrun": overrun, "wraparound": wraparound}[sys.argv[1]]()
