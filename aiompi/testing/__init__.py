"""Run a function, or a pytest test, on several ranks.

Both stand on one harness: a `job.Job` in the calling process starts the real launcher, and each
rank (`worker`) takes its orders over a `link.Link`. `processes.run_ranks` gives a job one function
to call. The pytest `plugin` gives it one test after another.

pytest imports this package in every project that has aiompi installed, so it loads its names on
first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["kill", "simulate"]

if TYPE_CHECKING:
    from aiompi.testing.killing import kill
    from aiompi.testing.simulation.entry import simulate
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'aiompi.testing' has no attribute {name!r}")
        module = "killing" if name == "kill" else "simulation.entry"
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
