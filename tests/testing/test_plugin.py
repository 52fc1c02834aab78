"""The verdicts that a user of plain ``pytest`` sees.

The sample suites here are run by the ``pytest`` beside this interpreter. The file needs nothing
else of the checkout, so CI also runs it against an installed wheel. Starting pytest and its ranks
is what takes the time, so most tests read their part of one run.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import coverage
import pytest

IMPORTS = "import asyncio, logging, os, signal, warnings\nimport pytest\n"
CONFTEST = """
import os, pathlib
pathlib.Path(f"{os.getpid()}.pid").touch()
if "aiompi.testing.rank_session" in __import__("sys").modules:  # its launcher and template too
    launcher = pathlib.Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2]
    for pid in (os.getppid(), launcher.split()[1]):
        pathlib.Path(f"{pid}.pid").touch()
"""

REUSE = """
def note(what):
    with open("events", "a") as file:
        print(what, os.getpid(), file=file)

@pytest.fixture(scope="module")
async def wide():
    note("up")
    yield
    note("down")

@pytest.mark.ranks(1)
@pytest.mark.parametrize("word", ["first", "second", "unwanted"])
async def test_word(comm, wide, word, record_property):
    note(word)
    warnings.warn(f"warned in {word}")
"""

UNMARKED = "open('imports', 'a').write('once ')"

MISUSE = """
@pytest.mark.ranks(2, timout=3)
def test_misspelled(): ...

@pytest.mark.ranks
def test_no_size(): ...

@pytest.mark.ranks([0])
def test_zero(): ...

@pytest.mark.ranks([])
def test_empty(): ...

def test_unmarked(comm): ...

def test_no_ranks_for_the_module(module_comm): ...

@pytest.mark.ranks(1, transport="smoke")
def test_no_such_transport(): ...

def test_ordinary(): ...
"""

# A job is replaced after each failure, so a test that passes shares the next one's job.
VERDICTS = """
pytestmark = pytest.mark.ranks(2)

@pytest.mark.ranks(1)
async def test_forgetful(comm):
    comm.send("lost", 0)

@pytest.fixture
async def broken():
    raise OSError("no such device")

@pytest.mark.ranks(1)
async def test_fixture_error(broken): ...

async def test_sum(comm):
    print("hello from", comm.rank)
    logging.warning("log of %d", comm.rank)
    if comm.rank == 1:
        assert [1, 2] == [1, 3]
    await comm.recv(source=1)

@pytest.fixture
def resource():
    yield
    print("released")

@pytest.mark.ranks(2, timeout=0.3)
async def test_hang(comm, resource):
    await comm.recv(source=1 - comm.rank, tag=40 + comm.rank)

kept = []  # asyncio holds a task only weakly, and the collector may run at any time

@pytest.mark.ranks(1, timeout=0.3)
async def test_stubborn():
    async def linger():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.Event().wait()
    kept.append(asyncio.create_task(linger()))

async def test_after_hang(comm):
    await comm.barrier()

async def test_crash(comm):
    if comm.rank == 1:
        print("last words", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    await comm.recv(source=1)

async def test_after_crash(comm):
    await comm.barrier()

@pytest.mark.ranks(2, on_failure="continue")
@pytest.mark.parametrize("expected", [0, 5])
async def test_death(comm, expected):
    import aiompi
    if comm.rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(aiompi.ProcFailedError) as caught:
        await comm.recv(source=0)
    assert caught.value.ranks == [expected]

@pytest.mark.skip(reason="marked")
async def test_marked(comm): ...

async def test_one_rank_skips(comm):
    if comm.rank == 1:
        pytest.skip("not here")
    await comm.recv(source=1)

@pytest.mark.xfail(strict=True)
async def test_passes_unexpectedly(comm): ...

@pytest.mark.xfail(strict=True, raises=KeyError, reason="known")
async def test_one_rank_fails_as_expected(comm):
    if comm.rank == 1:
        raise KeyError

@pytest.mark.ranks(3, simulate=True, seed=[7])
async def test_simulation(comm):
    assert await comm.allreduce(1) == 4
"""

KEPT = """
pytestmark = pytest.mark.ranks(1)

def test_opens(module_comm): ...

async def test_drops_a_call(comm, module_comm):
    comm.send("lost", 0)

async def test_starts_afresh(comm, module_comm):
    assert await module_comm.allreduce(1) == await comm.allreduce(1)
"""

UNITTEST = """
import unittest, aiompi
print("said on import")
warnings.warn("warned on import")
pytestmark = pytest.mark.ranks(2)

class TestPlain(unittest.TestCase):
    def setUp(self):
        self.size = aiompi.COMM_WORLD.size

    def test_unit_plain(self):
        self.assertEqual(self.size, 2)

class TestAsync(unittest.IsolatedAsyncioTestCase):
    async def test_unit_async(self): ...
"""

FAILING_TEARDOWN = """
@pytest.fixture(scope="session", autouse=True)
def widest():
    yield
    raise OSError("could not release")
"""

ON_RANKS_ONLY = "if __import__('aiompi').COMM_WORLD.size > 1: raise"

MEASURED = """
def role(rank):
    if rank == 0:
        return "first"
    if rank == 1:
        return "second"
    return "other"
"""

DISTRIBUTED = """
import measured, numpy

class Peculiar(Warning): ...

@pytest.mark.ranks(2)
@pytest.mark.xdist_group("pair")
class TestPair:
    async def test_roles(self, comm):
        warnings.warn("odd", Peculiar)
        assert await comm.allgather(measured.role(comm.rank)) == ["first", "second"]

    async def test_draws(self, comm):
        assert len(set(await comm.allgather(numpy.random.random()))) == 2

@pytest.mark.ranks(1)
async def test_wrong(comm):
    assert comm.size == 2

async def test_ordinary():
    await asyncio.sleep(0)
"""


class Run:
    """A finished run of pytest on ``modules``, which no rank has outlived."""

    def __init__(self, directory, *args, **modules):
        self.directory = directory
        for name, source in ({"conftest": CONFTEST} | modules).items():
            (directory / f"{name}.py").write_text(IMPORTS + source)
        options = ["-rA", "--strict-markers", "--junitxml=report.xml", "--basetemp=temp"]
        done = subprocess.run(
            [Path(sys.executable).with_name("pytest"), *options, *args],
            cwd=directory,
            env=os.environ | {"PYTEST_ADDOPTS": "", "COLUMNS": "100"},
            capture_output=True,
            text=True,
            timeout=180,
        )
        self.status, self.text, self.errors = done.returncode, done.stdout, done.stderr
        self.output = pytest.LineMatcher(self.text.splitlines())
        for path in directory.glob("*.pid"):
            with pytest.raises(ProcessLookupError):
                os.kill(int(path.stem), 0)

    def verdicts(self, *prefixes):
        """What the JUnit report says of each test whose name starts with one of ``prefixes``."""
        return [
            " ".join(part.tag for part in case if part.tag != "properties") or "passed"
            for case in ElementTree.parse(self.directory / "report.xml").iter("testcase")
            if case.get("name").startswith(prefixes)
        ]

    def report(self, name):
        """The section of the output that is about the test ``name``."""
        match = re.search(rf"^_+ .*\b{name}\b.* _+\n((?:(?!___|===).*\n)*)", self.text, re.M)
        assert match, self.text
        return pytest.LineMatcher(match[1].splitlines())


@pytest.fixture(scope="module")
def beside_pytest_asyncio(tmp_path_factory):
    return Run(
        tmp_path_factory.mktemp("asyncio"),
        *["--asyncio-mode=strict", "-k", "not unwanted"],
        test_kept=KEPT,
        test_misuse=MISUSE,
        test_reuse=REUSE,
        test_unittest=UNITTEST,
        test_unmarked=UNMARKED,
        test_verdicts=VERDICTS,
    )


@pytest.fixture(scope="module")
def without_pytest_asyncio(tmp_path_factory):
    return Run(
        tmp_path_factory.mktemp("alone"),
        *["-p", "no:asyncio", "-k", "not unwanted"],
        test_reuse=REUSE + FAILING_TEARDOWN,
        test_unmarked=UNMARKED,
    )


@pytest.fixture
def run(beside_pytest_asyncio):
    return beside_pytest_asyncio


def test_a_failure_shows_the_failing_ranks_assertion_and_output(run):
    assert run.verdicts("test_sum") == ["failure"]
    run.report("test_sum").fnmatch_lines(
        [
            ">*assert [[]1, 2] == [[]1, 3]",
            "E*At index 1 diff: 2 != 3",
            "*failed on rank 1*",
            "rank 0: ProcFailedError*",
            "*Captured stdout on rank 1*",
            "hello from 1",
            "*log of 1",
        ]
    )
    run.report("test_sum").no_fnmatch_line("*aiompi/testing*")
    run.output.fnmatch_lines(["FAILED test_verdicts.py::test_sum - rank 1: assert*"])


def test_a_hang_is_explained_and_its_fixtures_are_torn_down(run):
    assert run.verdicts("test_hang", "test_after_hang") == ["failure", "passed"]
    run.report("test_hang").fnmatch_lines(
        [
            "timed out after 0.3 s",
            "  rank 0 waits for rank 1: recv(source=1, tag=40)*test_verdicts.py:*",
            "  rank 1 waits for rank 0: recv(source=0, tag=41)*test_verdicts.py:*",
            "released",
        ]
    )


def test_a_task_that_outlasts_its_cancellation_is_named(run):
    run.report("test_stubborn").fnmatch_lines(["*left behind won't end*test_verdicts.py:*"])


def test_a_crash_names_its_rank_and_signal_and_keeps_its_output(run):
    assert run.verdicts("test_crash", "test_after_crash") == ["failure", "passed"]
    run.report("test_crash").fnmatch_lines(
        ["rank 1 *SIGKILL*", "*Captured stdout on rank 1*", "last words"]
    )


def test_under_continue_a_death_is_no_failure_but_a_survivors_assertion_is(run):
    assert run.verdicts("test_death") == ["passed", "failure"]
    run.output.fnmatch_lines(["FAILED *test_death[[]5] - rank 1: assert*"])


def test_a_forgotten_await_fails_the_test(run):
    assert run.verdicts("test_forgetful") == ["failure"]
    run.report("test_forgetful").fnmatch_lines(["E*send*await*"])


def test_a_forgotten_await_fails_a_test_whose_world_is_kept_for_the_module(run):
    names = ("test_opens", "test_drops_a_call", "test_starts_afresh")
    assert run.verdicts(*names) == ["passed", "failure", "passed"]
    run.report("test_drops_a_call").fnmatch_lines(["E*send*await*"])


def test_a_unittest_class_runs_on_the_ranks_unless_it_brings_a_loop(run):
    assert run.verdicts("test_unit_") == ["passed", "error"]
    run.report("test_unit_async").fnmatch_lines(["*a loop of its own*use a plain class*"])


def test_what_a_module_says_on_import_is_no_tests_output(run):
    run.output.no_fnmatch_line("said on import")
    assert run.text.count("UserWarning: warned on import") == 1


def test_a_failed_simulation_says_how_to_replay_it(run):
    assert run.verdicts("test_simulation") == ["failure"]
    run.report("test_simulation").fnmatch_lines(["*seed=7: pytest*::test_simulation[[]seed7]*"])


def test_xdist_coverage_and_auto_mode_work_together(tmp_path):
    run = Run(
        tmp_path,
        *["-n2", "--dist=loadgroup", "--asyncio-mode=auto", "--cov=measured", "--cov-branch"],
        measured=MEASURED,
        test_distributed=DISTRIBUTED + FAILING_TEARDOWN.replace("raise", ON_RANKS_ONLY),
    )
    assert run.verdicts("test_roles", "test_draws", "test_ordinary") == ["passed"] * 3
    assert run.verdicts("test_wrong") == ["failure"]
    run.report("test_wrong").fnmatch_lines(["E*assert 1 == 2", "*failed on rank 0*"])
    run.output.fnmatch_lines(["*Peculiar: odd"])
    run.output.fnmatch_lines(["rank 1: Traceback*", "OSError: could not release"])
    measurer = coverage.Coverage(tmp_path / ".coverage", config_file=False)
    measurer.load()
    source = (tmp_path / "measured.py").read_text().splitlines()
    missed = measurer.analysis2(str(tmp_path / "measured.py"))[3]
    assert [source[number - 1].strip() for number in missed] == ['return "other"']


def test_skips_expected_failures_and_fixture_errors_each_give_one_verdict(run):
    assert run.verdicts("test_marked", "test_one_rank") == ["skipped"] * 3
    assert run.verdicts("test_fixture_error", "test_passes_unexpectedly") == ["error", "failure"]
    run.report("test_fixture_error").fnmatch_lines(["E*OSError: no such device"])
    run.output.fnmatch_lines(["SKIPPED*not here", "XFAIL*test_one_rank_fails*known"])


def test_misuse_is_an_error_of_that_test_alone(run):
    messages = {
        "test_misspelled": "*.ranks: there is no argument 'timout'; did you mean timeout?",
        "test_no_size": "@pytest.mark.ranks: expected one size*",
        "test_zero": "@pytest.mark.ranks: n=0: expected at least 1 rank",
        "test_empty": "@pytest.mark.ranks: n=[[]]: a list needs at least one entry*",
        "test_unmarked": "the comm fixture needs ranks: mark test_unmarked with *.ranks(n)",
        "test_no_ranks_for_the_module": "the module_comm fixture needs real ranks: *",
        "test_no_such_transport": "can't join: unknown transport 'smoke'; choose from *tcp*",
    }
    assert run.verdicts(*messages, "test_ordinary") == ["error"] * 7 + ["passed"]
    for name, message in messages.items():
        run.report(name).fnmatch_lines([message])


@pytest.mark.parametrize("session", ["beside_pytest_asyncio", "without_pytest_asyncio"])
def test_ranks_are_reused_and_import_and_set_up_only_what_they_need(request, session):
    run = request.getfixturevalue(session)
    assert run.verdicts("test_word") == ["passed"] * 2
    run.output.fnmatch_lines(["*UserWarning: warned in second"])
    events = (run.directory / "events").read_text().split()
    assert events[::2] == ["up", "first", "second", "down"]
    assert len(set(events[1::2])) == 1
    assert (run.directory / "imports").read_text() == "once "


def test_an_error_in_a_wider_fixtures_teardown_fails_the_session(without_pytest_asyncio):
    run = without_pytest_asyncio
    assert (run.verdicts("test_"), run.status) == (["passed"] * 2, pytest.ExitCode.TESTS_FAILED)
    run.output.fnmatch_lines(["rank 0: Traceback*", "OSError: could not release"])


def test_a_rank_whose_pytest_cannot_start_shows_why_and_x_stops_the_run(tmp_path):
    conftest = """
def pytest_cmdline_main(config):
    if config.pluginmanager.has_plugin("aiompi-rank"):
        raise LookupError("no licence for this rank")
"""
    run = Run(tmp_path, "-x", conftest=CONFTEST + conftest, test_reuse=REUSE)
    assert run.verdicts("test_") == ["failure"]
    run.report("test_word").fnmatch_lines(
        ["rank 0 failed", "*conftest.py*in pytest_cmdline_main", "LookupError: no licence*"]
    )


def test_lists_make_a_case_for_each_size_and_transport(tmp_path):
    source = """
@pytest.mark.ranks([1, 3], transport=["shm", "tcp"])
def test_both(): ...

@pytest.mark.parametrize("x", ["a", pytest.param("b", marks=pytest.mark.ranks([2, 4]))])
def test_param(x): ...
"""
    run = Run(tmp_path, "--collect-only", "-q", test_lists=source)
    assert re.findall("::(.*)", run.text) == [
        "test_both[1ranks-shm]",
        "test_both[1ranks-tcp]",
        "test_both[3ranks-shm]",
        "test_both[3ranks-tcp]",
        "test_param[a]",
        "test_param[b-2ranks]",
        "test_param[b-4ranks]",
    ]


def test_loading_the_plugin_imports_nothing_heavy():
    code = "import sys, aiompi.testing.plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60).split()
    assert not {"numpy", "uvloop", "msgpack", "aiompi.testing.job"} & set(loaded)


@pytest.mark.parametrize(
    ("package", "version", "options"),
    [("pytest", "8.3.5", []), ("pytest_asyncio", "1.0.0", ["-n1"])],
)
def test_an_old_pytest_or_pytest_asyncio_is_refused(tmp_path, package, version, options):
    """Only the version's number is old here. CI also installs the real ones."""
    conftest = f"import {package}\n{package}.__version__ = {version!r}\n"
    marked = "@pytest.mark.ranks(1, simulate=True)\ndef test_marked(): ...\n"
    run = Run(tmp_path, *options, conftest=conftest, test_old=marked)
    assert run.status != 0
    assert f"this is {version}" in run.text + run.errors
    assert "passed" not in run.text
