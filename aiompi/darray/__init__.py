"""Distributed arrays, with numpy's indexing across ranks. It communicates by public calls alone."""

from aiompi._util.coroutines import mark_coroutine_methods
from aiompi.darray.arrays import DistArray
from aiompi.darray.axes import Block, Cyclic, Whole
from aiompi.darray.combining import COPY, COUNT
from aiompi.darray.distributions import Distribution
from aiompi.darray.plans import Plan

__all__ = ["COPY", "COUNT", "Block", "Cyclic", "DistArray", "Distribution", "Plan", "Whole"]

mark_coroutine_methods(DistArray, Plan)
