"""pytest's fixtures for a simulated test.

pytest keeps one value for each fixture, so the function-scoped ones of the project are run here
instead, once for each rank and in its task. The rest stay with pytest, and all ranks share them:
wider ones, and those of pytest and its plugins, which act on the whole process.
"""

import contextlib
import contextvars
import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pytest
from _pytest.fixtures import resolve_fixture_function

from aiompi.comm.communicator import Intracomm
from aiompi.testing.fixtures import is_async

PROVIDED = ("comm", "tmp_path", "shared_tmp_path")
OF_PYTEST = ("_pytest.", "pytest_", "aiompi.testing.")
Definition = pytest.FixtureDef[Any]


class SharedFixtures:
    """What the ranks of one test have in common. Building it sets the shared fixtures up."""

    def __init__(self, item: pytest.Function) -> None:
        __tracebackhide__ = True
        self.item = item
        self.request = item._request
        self.values: dict[str, Any] = {}
        self.teardown = contextlib.ExitStack()
        """Of the ranks' fixtures that need no rank. They may nest their patches of a global."""
        self._directory: Path | None = None
        for name in item.fixturenames:
            found = self.definitions(name)
            if name != "request" and not (found and runs_on_ranks(found[-1])):
                self.values[name] = self.request.getfixturevalue(name)
        item.addfinalizer(self.teardown.close)

    def definitions(self, name: str) -> list[Definition]:
        """Every fixture called ``name`` that the test can see, the overriding one last."""
        known = self.item._fixtureinfo.name2fixturedefs.get(name)
        return list(
            known or self.item.session._fixturemanager.getfixturedefs(name, self.item) or ()
        )

    def directory(self, name: str) -> Path:
        """A directory of this test's."""
        if self._directory is None:
            self._directory = vars(self.item.config)["_tmp_path_factory"].mktemp("simulation")
        path = self._directory / name
        path.mkdir(exist_ok=True)
        return path


def runs_on_ranks(definition: Definition) -> bool:
    """Whether each rank has a value of its own."""
    if _is_foreign(definition):
        return definition.argname in PROVIDED and definition.func.__name__ in PROVIDED
    return definition.scope == "function"


def _is_foreign(definition: Definition) -> bool:
    return definition.func.__module__.startswith(OF_PYTEST)


class RankRequest:
    """The ``request`` of a fixture that runs on a rank."""

    def __init__(self, fixtures: "RankFixtures", name: str | None) -> None:
        self._fixtures = fixtures
        self.fixturename = name
        parameters = getattr(getattr(fixtures.shared.item, "callspec", None), "params", {})
        if name in parameters:
            self.param = parameters[name]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fixtures.shared.request, name)

    def addfinalizer(self, finalizer: Callable[[], object]) -> None:
        """Call ``finalizer`` when this rank's fixtures are torn down."""
        self._fixtures.teardown.callback(finalizer)

    def getfixturevalue(self, name: str) -> Any:
        """This rank's value of a fixture that has been set up already."""
        return self._fixtures.existing(name)


class RankFixtures:
    """The fixtures of one rank."""

    def __init__(self, shared: SharedFixtures, comm: Intracomm) -> None:
        self.shared = shared
        self.comm = comm
        self.teardown = contextlib.AsyncExitStack()
        self._values: dict[Definition, Any] = {}
        self._need_rank: set[Definition] = set()

    async def value(self, name: str, asker: tuple[Definition, ...] = ()) -> Any:
        """The value of ``name``, for the test or for the last of a chain of fixtures."""
        __tracebackhide__ = True
        if name == "request":
            return RankRequest(self, asker[-1].argname if asker else None)
        if name in self.shared.values:
            return self.shared.values[name]
        found = [each for each in self.shared.definitions(name) if each not in asker]
        if not (found and runs_on_ranks(found[-1])):
            pytest.fail(
                f"in a simulation, fixture {asker[-1].argname!r} can't ask for {name!r}, which "
                "depends on it, is missing, or is a wider fixture that has been overridden",
                pytrace=False,
            )
        definition = found[-1]
        if definition not in self._values:
            self._values[definition] = await self._set_up(definition, (*asker, definition))
        if definition in self._need_rank:
            self._need_rank.update(asker)
        return self._values[definition]

    def existing(self, name: str) -> Any:
        """The value of a fixture that needs no setting up."""
        __tracebackhide__ = True
        if name in self.shared.values:
            return self.shared.values[name]
        for definition in reversed(self.shared.definitions(name)):
            if definition in self._values:
                return self._values[definition]
        pytest.fail(
            f"in a simulation, getfixturevalue can't set {name!r} up; make it an argument",
            pytrace=False,
        )

    async def _set_up(self, definition: Definition, chain: tuple[Definition, ...]) -> Any:
        __tracebackhide__ = True
        name = definition.argname
        if is_async(definition.func) or name == "comm":
            self._need_rank.add(definition)
        if _is_foreign(definition):
            if name == "comm":
                return self.comm
            return self.shared.directory(f"rank{self.comm.rank}" if name == "tmp_path" else "all")
        arguments = {each: await self.value(each, chain) for each in definition.argnames}
        function: Any = resolve_fixture_function(definition, self.shared.request)
        if inspect.iscoroutinefunction(function):
            return await function(**arguments)
        # Never given the test's exception: pytest resumes a fixture normally, whatever happened.
        if inspect.isasyncgenfunction(function):
            manager = contextlib.asynccontextmanager(function)(**arguments)
            value = await manager.__aenter__()
            self.teardown.push_async_callback(manager.__aexit__, None, None, None)
            return value
        if not inspect.isgeneratorfunction(function):
            return function(**arguments)
        plain = contextlib.contextmanager(function)(**arguments)
        value = plain.__enter__()
        finish = partial(plain.__exit__, None, None, None)
        if definition in self._need_rank:
            self.teardown.callback(finish)
        else:
            self.shared.teardown.callback(contextvars.copy_context().run, finish)
        return value
