"""A rank's side of the pytest plugin: its own pytest session, which runs tests on request.

It has the parent's command line, so the same plugins, conftest files and options apply. It imports
a test module only when a request names it, and writes no report, cache entry or terminal line. A
fixture of a wider scope lasts until this rank runs a test outside that scope, or stops.

The ranks are forked after pytest has loaded its plugins, which is most of its start-up time. That
is before it loads a conftest file, which may open a connection or start a thread.
"""

import asyncio
import contextlib
import functools
import importlib
import inspect
import io
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from types import MethodType
from typing import Any

import pytest
from _pytest.terminal import TerminalReporter
from _pytest.unittest import TestCaseFunction

from aiompi.errors import ArgumentValueError, MPIError
from aiompi.testing.cases import (
    CaseRequest,
    CaseResult,
    RecordedWarning,
    SessionOptions,
    output_file,
    start_measuring,
)
from aiompi.testing.control import (
    BecomeRank,
    ParentChannel,
    RankDone,
    RankFailure,
    RankJoined,
)
from aiompi.testing.fixtures import FIXTURE_VALUES, MODULE_WORLD, is_async
from aiompi.testing.rank_runner import RankRunner

PARENT_ONLY_OPTIONS: dict[str, object] = {
    "cacheclear": False,
    "cov_source": [],
    "debug": None,
    "dist": "no",
    "htmlpath": None,
    "lf": False,
    "log_file": os.devnull,
    "maxfail": 0,
    "numprocesses": None,
    "pastebin": None,
    "report_log": None,
    "reruns": 0,
    "trace": False,
    "tx": [],
    "usepdb": False,
    "xmlpath": None,
}
"""Options of pytest and of common plugins, with the values that turn them off."""

PARENT_ONLY_PLUGINS = ("lfplugin", "nfplugin", "stepwiseplugin", "terminalreporter")

SHARED_IMPORTS = (
    *("pdb", "numpy.random", "aiompi._api"),
    *("aiompi.transports.shm.transport", "aiompi.transports.tcp.transport"),
)
"""What each rank would otherwise import for itself."""


def run_pytest(args: list[str], become_rank: BecomeRank) -> None:
    """Start pytest, fork the ranks during its start-up, and run each requested test."""
    for name in SHARED_IMPORTS:
        with contextlib.suppress(ImportError):  # Without a compiler there is no shared memory.
            importlib.import_module(name)
    # aiompi is imported already, and pytest would warn that it can't rewrite it.
    own = ["--capture=no", "-W", "ignore::pytest.PytestAssertRewriteWarning"]
    end = args.index("--") if "--" in args else len(args)
    fork = _Fork(become_rank)
    status = pytest.main([*args[:end], *own, *args[end:]], plugins=[fork])
    if fork.session is None or not fork.session.stopped:
        sys.stderr.write(fork.session.terminal.getvalue() if fork.session else "")
        sys.exit(status or 1)


class _Fork:
    """The pytest hook that forks the ranks."""

    def __init__(self, become_rank: BecomeRank) -> None:
        self.session: RankSession | None = None
        self._become_rank = become_rank

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(
        self, early_config: pytest.Config
    ) -> Generator[None, object, object]:
        channel, options = self._become_rank()
        assert isinstance(options, SessionOptions)
        if options.capture:
            for descriptor, stream in ((1, "stdout"), (2, "stderr")):
                with output_file(options.directory, channel.rank, stream).open("ab") as file:
                    os.dup2(file.fileno(), descriptor)
        self.session = RankSession(channel, options)
        early_config.pluginmanager.register(self.session)
        # pytest-cov starts in this hook, and a second controller would erase the parent's data.
        early_config.known_args_namespace.cov_source = []
        return (yield)


class _NextTest(pytest.Item):
    """A placeholder for the next test, which is not known yet. It keeps wider fixtures alive."""

    def runtest(self) -> None:
        raise MPIError("a placeholder is never run")


class RankSession:
    """The hooks that make a pytest session run the tests that the parent requests."""

    __name__ = "aiompi-rank"

    def __init__(self, channel: ParentChannel, options: SessionOptions) -> None:
        self.stopped = False
        self.terminal = io.StringIO()
        self._channel = channel
        self._options = options
        scratch = options.directory / f"rank{channel.rank}.coverage"
        self._save_coverage = start_measuring(options.coverage, scratch)
        self._starting = pytest.MonkeyPatch()
        self._starting.setattr(warnings, "showwarning", lambda *_: None)  # The parent shows them.
        self._env: Mapping[str, str] = {}
        self._rank_runner = RankRunner(channel)
        self._deferring = True
        self._files: dict[Path, list[pytest.File]] = {}
        self._items: dict[str, pytest.Item] = {}
        self._collection_errors: list[str] = []
        self._result = CaseResult()
        self._failed = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        """Turn off what only the parent should do."""
        vars(config.option).update(PARENT_ONLY_OPTIONS)
        config.option.basetemp = str(self._options.directory / f"rank{self._channel.rank}")
        config.stash[MODULE_WORLD] = self._rank_runner.module_world
        return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        """Keep this session out of the terminal and the cache."""
        manager = config.pluginmanager
        for name in PARENT_ONLY_PLUGINS:
            if manager.has_plugin(name):
                manager.unregister(name=name)
        # Assertion messages and many plugins need there to be a reporter.
        manager.register(TerminalReporter(config, self.terminal), "terminalreporter")

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        """Find the test files, and open none."""
        session.perform_collect([arg.partition("::")[0] for arg in session.config.args])
        self._deferring = False
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> pytest.CollectReport | None:
        """Postpone collecting a file, and report it as empty for now."""
        if not (self._deferring and isinstance(collector, pytest.File)):
            return None
        self._files.setdefault(collector.path, []).append(collector)
        return pytest.CollectReport(collector.nodeid, "passed", None, [])

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """Keep what may explain a missing test."""
        if not report.passed:
            self._collection_errors.append(report.longreprtext)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        """Run tests until the job says stop."""
        self._starting.undo()
        self._forget_output()
        requests = self._channel.requests()
        while case := self._rank_runner.wait_for(lambda: next(requests, None)):
            self._result, self._failed = CaseResult(), False
            if item := self._find(session, case):
                self._result.teardown_errors += _tear_down_until(
                    session, self._fixture_scope(item, case)
                )
                self._run(item, case)
            sys.stdout.flush()
            sys.stderr.flush()
            self._save_coverage()
            self._channel.send(RankDone(self._result))
        for error in _tear_down_until(session, None):
            self._channel.send(RankFailure(self._channel.rank, error, None, secondary=False))
        self._save_coverage()
        self.stopped = True
        return True

    def _forget_output(self) -> None:
        """Discard the output of start-up and imports, which the parent has printed too."""
        if self._options.capture:
            for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
                stream.flush()
                os.ftruncate(descriptor, 0)

    def _fixture_scope(self, item: pytest.Item, case: CaseRequest) -> pytest.Item:
        """The item whose wider fixtures may stay. New settings need a new ``module_comm``."""
        before, self._env = self._env, case.env
        module = item.getparent(pytest.Module)
        if self._rank_runner.world_is_kept and case.env != before and module and module.parent:
            return _NextTest.from_parent(module.parent, name="next")
        return item

    def _find(self, session: pytest.Session, case: CaseRequest) -> pytest.Item | None:
        if files := self._files.pop(case.path, None):
            with warnings.catch_warnings(record=True):  # The parent shows them.
                items = [item for file in files for item in session.genitems(file)]
            self._items.update((item.nodeid, item) for item in items)
            session.config.hook.pytest_collection_modifyitems(
                session=session, config=session.config, items=items
            )
            if case.nodeid in self._items:
                self._forget_output()
        if case.nodeid not in self._items:
            reason = (
                "\n".join(self._collection_errors) or "its id must be the same in every process"
            )
            summary = f"{case.nodeid} was not collected on this rank: {reason}"
            self._channel.send(RankFailure(self._channel.rank, summary, None, secondary=False))
        return self._items.get(case.nodeid)

    def _run(self, item: pytest.Item, case: CaseRequest) -> None:
        assert isinstance(item, pytest.Function)
        with pytest.MonkeyPatch.context() as patch:
            for name, value in case.env.items():
                patch.setenv(name, value)
            # On the instance, to come before the methods of pytest-asyncio's subclasses.
            patch.setitem(vars(item), "setup", functools.partial(self._set_up, item, case))
            patch.setitem(vars(item), "runtest", functools.partial(self._call, item))
            assert item.parent is not None
            next_test = _NextTest.from_parent(item.parent, name="next")
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=next_test)

    def _set_up(self, item: pytest.Function, case: CaseRequest) -> None:
        __tracebackhide__ = True
        stack = contextlib.ExitStack()
        item.addfinalizer(stack.close)  # The first added is the last run.
        try:
            stack.enter_context(self._rank_runner.test())
        except ArgumentValueError as error:
            # Not checked in the parent: a transport may exist only in the ranks' environment.
            raise pytest.fail.Exception(f"can't join: {error}", pytrace=False) from None
        self._channel.send(RankJoined())
        item.stash[FIXTURE_VALUES] = {
            "comm": self._rank_runner.comm,
            "shared_tmp_path": case.shared_tmp_path,
        }
        stack.callback(item.stash.__delitem__, FIXTURE_VALUES)
        _own_class(item).setup(item)

    def _call(self, item: pytest.Function) -> None:
        __tracebackhide__ = True
        if inspect.iscoroutinefunction(item.obj):
            arguments = {name: item.funcargs[name] for name in item._fixtureinfo.argnames}
            self._rank_runner.run(lambda: item.obj(**arguments))
        else:
            _own_class(item).runtest(item)
            self._rank_runner.run(lambda: asyncio.sleep(0))  # A forgotten await shows on the loop.

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[object]
    ) -> Generator[None, object, object]:
        """Run async fixtures on the test's loop."""
        __tracebackhide__ = True
        with pytest.MonkeyPatch.context() as patch:
            if _needs_adapting(fixturedef.func):
                wide = fixturedef.scope != "function"
                patch.setattr(
                    fixturedef, "func", _sync_fixture(fixturedef.func, self._rank_runner, wide=wide)
                )
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Record each phase. On a failure tell the job, and only then the peers."""
        report = yield
        if self._failed:
            return report  # Without its world, a teardown may well fail too.
        data = item.config.hook.pytest_report_to_serializable(config=item.config, report=report)
        data["user_properties"] = [(name, _plain(value)) for name, value in report.user_properties]
        self._result.reports.append(data)
        if call.excinfo and (report.failed or hasattr(report, "wasxfail")):
            self._failed = True
            self._channel.send(
                RankFailure.of(self._channel.rank, call.excinfo.value, self._result.reports)
            )
            self._rank_runner.leave_as_failed()
        return report

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        """Keep a test's warnings for the parent, which has the others already."""
        if when == "runtest":
            found = warning_message
            self._result.warnings.append(
                RecordedWarning(
                    found.category.__name__, str(found.message), found.filename, found.lineno
                )
            )


def _own_class(item: pytest.Function) -> type[pytest.Function]:
    """pytest's class for ``item``, and not that of a plugin which would give it another loop."""
    return TestCaseFunction if isinstance(item, TestCaseFunction) else pytest.Function


def _tear_down_until(session: pytest.Session, item: pytest.Item | None) -> Iterator[str]:
    """End the fixtures that ``item`` is outside the scope of, and yield any error's traceback."""
    try:
        session._setupstate.teardown_exact(item)
    except (Exception, BaseExceptionGroup, pytest.fail.Exception):
        yield traceback.format_exc()


def _plain(value: object) -> object:
    """A property's value in a form that the parent can surely unpickle."""
    return value if type(value) in (bool, int, float, str) else str(value)


def _sync_fixture(
    function: Callable[..., Any], runner: RankRunner, *, wide: bool
) -> Callable[..., Any]:
    """Wrap an async fixture in a synchronous one that runs it on the rank's loop.

    ``wide`` is true if its scope is more than one test. The wrapper has none of the original's
    attributes, so pytest-asyncio does not run it on another loop.
    """
    if isinstance(function, MethodType):
        # Still a method, because pytest binds it again to each test's instance.
        return MethodType(_sync_fixture(function.__func__, runner, wide=wide), function.__self__)

    def fixture(*args: object, **kwargs: object) -> Iterator[object]:
        __tracebackhide__ = True
        if inspect.isgeneratorfunction(function):
            yield from function(*args, **kwargs)
            return
        if not is_async(function):
            yield function(*args, **kwargs)
            return
        with runner.wide_fixture() if wide else contextlib.nullcontext(runner.run) as run:
            if inspect.iscoroutinefunction(function):
                yield run(lambda: function(*args, **kwargs))
                return
            generator = function(*args, **kwargs)
            nothing = object()
            if (value := run(lambda: anext(generator, nothing))) is nothing:
                pytest.fail(f"fixture {function.__name__} did not yield a value", pytrace=False)
            yield value
            if run(lambda: anext(generator, nothing)) is not nothing:
                pytest.fail(f"fixture {function.__name__} has more than one yield", pytrace=False)

    return fixture


def _needs_adapting(function: Callable[..., Any]) -> bool:
    """Whether a fixture is async, or is one that pytest-asyncio would give a loop."""
    return is_async(function) or hasattr(function, "_force_asyncio_fixture")
