"""Measurements that aiompi's ranks make of themselves, for the table "At the same time".

A probe runs on every rank of a fresh job and returns a `Reading`, or `None` on a rank that
measures nothing. The driver reports the highest.
"""

from typing import NamedTuple


class Reading(NamedTuple):
    """A figure in its row's unit, and a remark to print beside it."""

    value: float
    remark: str = ""
