"""The part of the pytest plugin that runs a test marked ``ranks(n, simulate=True)``.

pytest keeps one value for each fixture. So the project's function-scoped fixtures are run here
instead, once for each rank and in its task. pytest runs the others, and all ranks share them: those
of a wider scope, and those of pytest and its plugins, which act on the whole process.
"""

import asyncio
import contextlib
import contextvars
import inspect
import os
import shlex
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import Any

import pytest
from _pytest.fixtures import resolve_fixture_function

from aiompi.comm.base import simulated_rank
from aiompi.comm.communicator import Intracomm
from aiompi.errors import MPIError
from aiompi.testing.fixtures import is_async
from aiompi.testing.marker import is_simulated, marker_of, simulation_arguments
from aiompi.testing.simulation.entry import run_scenario
from aiompi.testing.simulation.scenario import Scenario

PROVIDED = ("comm", "tmp_path", "shared_tmp_path")
PYTEST_MODULES = ("_pytest.", "pytest_", "aiompi.testing.")
Definition = pytest.FixtureDef[Any]


class SharedFixtures:
    """What the ranks of one test have in common. Building it sets the shared fixtures up."""

    def __init__(self, item: pytest.Function) -> None:
        __tracebackhide__ = True
        self.item = item
        self.request = item._request
        self.values: dict[str, Any] = {}
        self.teardown = contextlib.ExitStack()
        """Tears down the ranks' fixtures that need no rank, last first: they may patch a global."""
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
    if _is_from_pytest(definition):
        return definition.argname in PROVIDED and definition.func.__name__ in PROVIDED
    return definition.scope == "function"


def _is_from_pytest(definition: Definition) -> bool:
    return definition.func.__module__.startswith(PYTEST_MODULES)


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

    async def value(self, name: str, chain: tuple[Definition, ...] = ()) -> Any:
        """The value of ``name``, for the test or for the last of a chain of fixtures."""
        __tracebackhide__ = True
        if name == "request":
            return RankRequest(self, chain[-1].argname if chain else None)
        if name in self.shared.values:
            return self.shared.values[name]
        found = [each for each in self.shared.definitions(name) if each not in chain]
        if not (found and runs_on_ranks(found[-1])):
            pytest.fail(
                f"in a simulation, fixture {chain[-1].argname!r} can't ask for {name!r}, which "
                "depends on it, is missing, or is a wider fixture that has been overridden",
                pytrace=False,
            )
        definition = found[-1]
        if definition not in self._values:
            self._values[definition] = await self._set_up(definition, (*chain, definition))
        if definition in self._need_rank:
            self._need_rank.update(chain)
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
        if _is_from_pytest(definition):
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


TEST_OUTCOMES = (Exception, BaseExceptionGroup, pytest.fail.Exception, pytest.skip.Exception)


class SimulatedTests:
    """The pytest hooks that run marked tests in the simulator."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        """Replace the setup and call phases of a simulated test."""
        with pytest.MonkeyPatch.context() as patch:
            if (
                isinstance(item, pytest.Function)
                and (mark := marker_of(item))
                and is_simulated(mark)
            ):
                test = SimulatedTest(item, mark)
                # On the instance, to come before the methods of pytest-asyncio's subclasses.
                patch.setitem(vars(item), "setup", test.set_up)
                patch.setitem(vars(item), "runtest", test.call)
            return (yield)


class SimulatedTest:
    """One case. The fixtures of its ranks live and end within pytest's call phase."""

    def __init__(self, item: pytest.Function, mark: pytest.Mark) -> None:
        self.item = item
        self.mark = mark

    def set_up(self) -> None:
        """Set up the fixtures that the ranks share, and check the marker."""
        __tracebackhide__ = True
        self.shared = SharedFixtures(self.item)
        try:
            self.scenario = Scenario.checked(**simulation_arguments(self.mark))
        except MPIError as error:
            raise pytest.fail.Exception(f"@pytest.mark.ranks: {error}", pytrace=False) from None

    def call(self) -> None:
        """Run the simulation, and raise what it does."""
        __tracebackhide__ = True

        async def outcome() -> BaseException | None:
            __tracebackhide__ = True
            try:
                await run_scenario(self._on_rank, self.scenario)
            except TEST_OUTCOMES as error:
                return error  # as a value, to keep asyncio's frames out of the report
            return None

        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            error = runner.run(outcome())
        if error is not None:
            path = os.path.relpath(self.item.path, self.item.config.invocation_params.dir)
            name = shlex.quote(f"{path}::{self.item.nodeid.partition('::')[2]}")
            error.add_note(f"to repeat it with seed={self.scenario.seed}: pytest {name}")
            raise error

    async def _on_rank(self, comm: Intracomm) -> None:
        __tracebackhide__ = True
        item, fixtures = self.item, RankFixtures(self.shared, comm)
        rank = simulated_rank.get()
        async with fixtures.teardown:
            try:
                values = {name: await fixtures.value(name) for name in item.fixturenames}
                result = item.obj(**{name: values[name] for name in item._fixtureinfo.argnames})
                if inspect.isawaitable(result):
                    await result
            except BaseException as error:
                # Before the teardown, which may wait for other ranks and so hide the cause.
                rank.simulation.on_raised(rank, error)
                raise
