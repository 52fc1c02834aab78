"""Run a function or a pytest test on several ranks, as processes or in a simulation.

With processes, a `job.RankJob` in the calling process (the parent) starts the real launcher through
`worker`, and sends requests to each rank over its `control.ParentChannel`. `processes.run_ranks`
sends one function. The pytest `plugin` sends one test after another. The `simulation` package runs
all ranks in one process instead.

pytest imports this package in every project that has aiompi installed, so its names are loaded on
first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["kill", "simulate"]

if TYPE_CHECKING:
    from aiompi.testing.fault_injection import kill
    from aiompi.testing.simulation.entry import simulate
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'aiompi.testing' has no attribute {name!r}")
        module = "fault_injection" if name == "kill" else "simulation.entry"
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
