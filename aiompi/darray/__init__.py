"""Distributed arrays, with numpy's indexing across ranks. Built on the public API alone."""

from aiompi._util.introspection import mark_coroutine_methods
from aiompi.darray.array import DistArray
from aiompi.darray.distribution import Block, Cyclic, Distribution, Whole
from aiompi.darray.errors import (  # noqa: F401  # pickles name them here
    BadIndexError,
    BadIndexTypeError,
    BadTypeError,
    BadValueError,
)
from aiompi.darray.ops import COPY, COUNT
from aiompi.darray.plan import Plan

__all__ = ["COPY", "COUNT", "Block", "Cyclic", "DistArray", "Distribution", "Plan", "Whole"]

mark_coroutine_methods(DistArray, Plan)
