"""Reads a context variable. Compiled code does it directly, through ``context_variables.pxd``."""

from contextvars import ContextVar
from typing import Any


def value_of(variable: ContextVar[Any]) -> Any:
    """The value of a variable that has a default."""
    return variable.get()
