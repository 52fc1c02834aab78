"""Run a function, or a pytest test, on several ranks.

Both stand on one harness: a `job.Job` in the calling process starts the real launcher, and each
rank (`worker`) takes its orders over a `link.Link`. `processes.run_ranks` gives a job one function
to call. The pytest `plugin` gives it one test after another.

pytest imports this package in every project that has aiompi installed, so it loads its names,
which are those of the `simulation`, on first use.
"""

from typing import TYPE_CHECKING, Any

__all__ = ["kill", "simulate"]

if TYPE_CHECKING:
    from aiompi.testing.simulation.entry import kill, simulate
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'aiompi.testing' has no attribute {name!r}")
        from aiompi.testing.simulation import entry

        return getattr(entry, name)
