"""Plans: the functions that turn a collective's arguments into its data, schedule and fingerprint.

A plan runs when its call starts. What it raises fails the call on every rank.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from aiompi.collectives.plans import alltoall, gather, reduce_scatter

__all__ = ["alltoall", "gather", "reduce_scatter"]


def __getattr__(name: str) -> ModuleType:
    """Load ``plans.gather`` and the like on first use, since many programs need only ``basic``."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
