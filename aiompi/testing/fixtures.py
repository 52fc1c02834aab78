"""The fixtures for tests that are marked ``ranks``.

With real processes, every fixture runs on every rank and never in the pytest process. A test's
async fixtures and its body run in one task on uvloop, so a fixture can communicate before and after
its ``yield``, or hold a ``TaskGroup`` across it. Synchronous fixtures and tests run while that loop
is stopped; to communicate, a synchronous test calls `aiompi.run`. Tasks that a test leaves behind
are cancelled. pytest's ``tmp_path`` is a different directory on each rank.

A fixture of a wider scope is set up once in each rank process, so again for another number of ranks
or after a failure. An error in its teardown is printed at the end of the run, and fails it.

With ``simulate=True``, your function-scoped fixtures run once for each rank, in its task. Wider
fixtures, and those of pytest and its plugins, are set up once and shared.
``request.getfixturevalue`` then gives only fixtures that are already set up.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import pytest

if TYPE_CHECKING:
    from aiompi import Intracomm

FIXTURE_VALUES = pytest.StashKey[dict[str, Any]]()
"""On a rank: the values of this module's fixtures for the running test."""
MODULE_WORLD = pytest.StashKey[Callable[[], AbstractContextManager["Intracomm"]]]()
"""On a rank: the function that creates ``module_comm``."""


@pytest.fixture
def comm(request: pytest.FixtureRequest) -> Intracomm:
    """The world communicator of a test marked ``ranks``. It is new for each test.

    `aiompi.COMM_WORLD` is the same world, unless the module uses `module_comm`.
    """
    return cast("Intracomm", _value(request))


@pytest.fixture(scope="module")
def module_comm(request: pytest.FixtureRequest) -> Iterator[Intracomm]:
    """A communicator of all ranks, for fixtures of class or module scope.

    It needs real processes. From its first use to the end of the module, the ranks stay in one
    world:

    - `comm` is a new duplicate of that world for each test, so its messages do not carry over.
      Messages on ``COMM_WORLD``, and the counters, do.
    - A rank that finishes its test has not left, so a peer that still waits for it times out.
    - A test with another ``transport`` or ``env`` has the module's fixtures set up again.
    """
    if MODULE_WORLD not in request.config.stash:
        pytest.fail(
            "the module_comm fixture needs real ranks: mark each test that uses it with "
            "@pytest.mark.ranks(n), without simulate=True",
            pytrace=False,
        )
    with request.config.stash[MODULE_WORLD]() as world:
        yield world


@pytest.fixture
def shared_tmp_path(request: pytest.FixtureRequest) -> Path:
    """A new directory that is the same on every rank of a test marked ``ranks``."""
    path: Path = _value(request)
    path.mkdir(exist_ok=True)
    return path


def _value(request: pytest.FixtureRequest) -> Any:
    if FIXTURE_VALUES not in request.node.stash:
        pytest.fail(
            f"the {request.fixturename} fixture needs ranks: "
            f"mark {request.node.name} with @pytest.mark.ranks(n)",
            pytrace=False,
        )
    return request.node.stash[FIXTURE_VALUES][request.fixturename]


def is_async(function: Callable[..., Any]) -> bool:
    """Whether ``function`` was written with ``async def``."""
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
