"""The part of the pytest plugin that runs a test marked ``ranks(n, simulate=True)``."""

import asyncio
import inspect
import os
import shlex
from collections.abc import Generator

import pytest

from aiompi.comm.base import simulated_rank
from aiompi.comm.communicator import Intracomm
from aiompi.errors import MPIError
from aiompi.testing.marker import is_simulated, marker_of, simulation_arguments
from aiompi.testing.simulation.entry import play
from aiompi.testing.simulation.fixtures import RankFixtures, SharedFixtures
from aiompi.testing.simulation.scenario import Scenario

OUTCOMES = (Exception, BaseExceptionGroup, pytest.fail.Exception, pytest.skip.Exception)


class SimulatedTests:
    """The hooks that hand marked tests to the simulator."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        """Take the place of a simulated test's own setup and call."""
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
                await play(self._on_rank, self.scenario)
            except OUTCOMES as error:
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
        member = simulated_rank.get()
        async with fixtures.teardown:
            try:
                values = {name: await fixtures.value(name) for name in item.fixturenames}
                result = item.obj(**{name: values[name] for name in item._fixtureinfo.argnames})
                if inspect.isawaitable(result):
                    await result
            except BaseException as error:
                # Before the teardown, which may wait for other ranks and so hide the cause.
                member.run.on_raised(member, error)
                raise
