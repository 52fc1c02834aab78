"""The verdicts that a user of plain ``pytest`` sees."""

import os
import subprocess
import sys
import textwrap

import pytest

pytest_plugins = ["pytester"]

IMPORTS = "import asyncio, logging, os, signal, warnings\nimport pytest\n"


@pytest.fixture
def run(pytester):
    """Run pytest on a test module, and check that no rank outlived it."""
    pytester.makeconftest(
        """
        import os, pathlib
        pathlib.Path(f"{os.getpid()}.pid").touch()
        """
    )

    def run(source, *args):
        pytester.makepyfile(test_sample=IMPORTS + textwrap.dedent(source))
        result = pytester.runpytest_subprocess("-rA", "--strict-markers", *args, timeout=120)
        for path in pytester.path.glob("*.pid"):
            with pytest.raises(ProcessLookupError):
                os.kill(int(path.stem), 0)
        return result

    return run


def test_a_failure_shows_the_failing_ranks_assertion_and_output(run, pytester):
    result = run(
        """
        @pytest.mark.ranks(2)
        async def test_sum(comm):
            print("hello from", comm.rank)
            logging.warning("log of %d", comm.rank)
            if comm.rank == 1:
                assert [1, 2] == [1, 3]
            await comm.recv(source=1)

        @pytest.mark.ranks(2)
        async def test_never_reached(comm): ...
        """,
        "-x",
        "--junitxml=report.xml",
    )
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        [
            ">*assert [[]1, 2] == [[]1, 3]",
            "E*At index 1 diff: 2 != 3",
            "*failed on rank 1*",
            "rank 0: ProcFailedError*",
            "*Captured stdout on rank 1*",
            "hello from 1",
            "*log of 1",
            "FAILED test_sample.py::test_sum - rank 1: assert*",
        ]
    )
    result.stdout.no_fnmatch_line("*aiompi/testing*")
    assert 'failures="1"' in (pytester.path / "report.xml").read_text()


def test_a_hang_is_explained_and_its_fixtures_are_torn_down(run):
    result = run(
        """
        @pytest.fixture
        def resource():
            yield
            print("released")

        @pytest.mark.ranks(2, timeout=0.3)
        async def test_hang(comm, resource):
            await comm.recv(source=1 - comm.rank, tag=40 + comm.rank)

        @pytest.mark.ranks(2)
        async def test_next(comm):
            await comm.barrier()
        """
    )
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(
        ["timed out after 0.3 s", "rank 0:", "*tag*40*", "rank 1:", "*tag*41*", "released"]
    )


def test_a_crash_names_its_rank_and_signal_and_keeps_its_output(run):
    result = run(
        """
        @pytest.mark.ranks(2)
        async def test_crash(comm):
            if comm.rank == 1:
                print("last words", flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
            await comm.recv(source=1)

        @pytest.mark.ranks(1)
        async def test_next(comm): ...
        """
    )
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(["rank 1 *SIGKILL*", "*Captured stdout on rank 1*", "last words"])


def test_under_continue_a_death_is_no_failure_but_a_survivors_assertion_is(run):
    result = run(
        """
        import aiompi

        @pytest.mark.ranks(2, on_failure="continue")
        @pytest.mark.parametrize("expected", [0, 5])
        async def test_death(comm, expected):
            if comm.rank == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            with pytest.raises(aiompi.ProcFailedError) as caught:
                await comm.recv(source=0)
            assert caught.value.ranks == [expected]
        """
    )
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["FAILED *test_death[[]5] - rank 1: assert*"])


def test_a_forgotten_await_fails_the_test(run):
    result = run(
        """
        @pytest.mark.ranks(1)
        async def test_forgetful(comm):
            comm.send("lost", 0)
        """
    )
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["E*send*await*"])


def test_skips_expected_failures_and_fixture_errors_each_give_one_verdict(run):
    result = run(
        """
        pytestmark = pytest.mark.ranks(2)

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

        @pytest.fixture
        async def broken():
            raise OSError("no such device")

        @pytest.mark.ranks(1)
        async def test_fixture_error(broken): ...
        """
    )
    result.assert_outcomes(skipped=2, failed=1, xfailed=1, errors=1)
    result.stdout.fnmatch_lines(["E*OSError: no such device", "SKIPPED*not here", "XFAIL*known"])


@pytest.mark.parametrize("args", [["--asyncio-mode=strict"], ["-p", "no:asyncio"]], ids=" ".join)
def test_ranks_are_reused_and_import_and_set_up_only_what_they_need(run, pytester, args):
    pytester.makepyfile(test_other="import os; open('imports', 'a').write('once ')")
    result = run(
        """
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
        """,
        *["-k", "not unwanted", *args],
    )
    result.assert_outcomes(passed=2, deselected=1)
    result.stdout.fnmatch_lines(["*UserWarning: warned in second"])
    events = (pytester.path / "events").read_text().split()
    assert events[::2] == ["up", "first", "second", "down"]
    assert len(set(events[1::2])) == 1
    assert (pytester.path / "imports").read_text() == "once "


def test_an_error_in_a_wider_fixtures_teardown_fails_the_session(run):
    result = run(
        """
        @pytest.fixture(scope="session")
        def wide():
            yield
            raise OSError("could not release")

        @pytest.mark.ranks(1)
        async def test_fine(wide): ...
        """
    )
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["rank 0: Traceback*", "OSError: could not release"])


def test_lists_make_a_case_for_each_size_and_transport(run):
    result = run(
        """
        @pytest.mark.ranks([1, 3], transport=["shm", "tcp"])
        def test_both(): ...

        @pytest.mark.parametrize("x", ["a", pytest.param("b", marks=pytest.mark.ranks([2, 4]))])
        def test_param(x): ...
        """,
        "--collect-only",
        "-q",
    )
    assert [line.partition("::")[2] for line in result.outlines if "::" in line] == [
        "test_both[1ranks-shm]",
        "test_both[1ranks-tcp]",
        "test_both[3ranks-shm]",
        "test_both[3ranks-tcp]",
        "test_param[a]",
        "test_param[b-2ranks]",
        "test_param[b-4ranks]",
    ]


def test_misuse_is_an_error_of_that_test_alone(run):
    result = run(
        """
        @pytest.mark.ranks(2, timout=3)
        def test_misspelled(): ...

        @pytest.mark.ranks
        def test_no_size(): ...

        @pytest.mark.ranks([0])
        def test_zero(): ...

        @pytest.mark.ranks([])
        def test_empty(): ...

        def test_unmarked(comm): ...

        def test_ordinary(): ...
        """
    )
    result.assert_outcomes(errors=5, passed=1)
    result.stdout.fnmatch_lines(
        [
            "@pytest.mark.ranks: there is no argument 'timout'; did you mean timeout?",
            "@pytest.mark.ranks: expected one size*",
            "@pytest.mark.ranks: n=0: expected at least 1 rank",
            "@pytest.mark.ranks: n=[[]]: a list needs at least one entry*",
            "the comm fixture needs ranks: mark test_unmarked with @pytest.mark.ranks(n)",
        ]
    )


def test_loading_the_plugin_imports_nothing_heavy():
    code = "import sys, aiompi.testing.plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60).split()
    assert not {"numpy", "uvloop", "msgpack", "aiompi.testing.job"} & set(loaded)
