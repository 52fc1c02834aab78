"""The command line: what it accepts, and what it says of the rest."""

import subprocess
import sys

import pytest

from aiompi.errors import ArgumentValueError
from aiompi.launch.options import parse
from aiompi.leaf import library
from aiompi.runtime import is_compiled


@pytest.mark.parametrize("count", [["-n", "4"], ["-np", "4"], ["-n4"], ["-n=4"]])
def test_every_spelling_of_the_rank_count_is_read(count):
    assert parse([*count, __file__], {}).ranks == 4


@pytest.mark.parametrize(
    ("words", "program"),
    [
        ([__file__], ["--", __file__]),
        (["--", __file__], ["--", __file__]),
        (["-m", "tool"], ["-m", "tool"]),
        (["-mtool"], ["-m", "tool"]),
    ],
)
def test_what_follows_the_program_belongs_to_it(words, program):
    options = parse([*words, "-n", "3", "--help", "--", ""], {})
    assert options.ranks == 1
    assert options.program == [*program, "-n", "3", "--help", "--", ""]


def test_flags_override_settings_and_become_the_ranks_settings():
    environ = {"AIOMPI_GRACE": "3", "AIOMPI_TRANSPORTS": "nonsense"}
    options = parse(["--transport=tcp,shm", "--grace", "0.5", __file__], environ)
    assert options.environment == {"AIOMPI_GRACE": "0.5", "AIOMPI_TRANSPORTS": "tcp,shm"}
    assert options.grace == 0.5


def test_the_grace_setting_holds_without_its_flag():
    assert parse([__file__], {"AIOMPI_GRACE": "3"}).grace == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-n", "0"], "-n '0': expected a number of ranks"),
        (["-n", "-2"], "-n '-2': expected a number of ranks"),
        (["-np", "two"], "-np 'two': expected a number of ranks"),
        (["-n"], "-n needs a value"),
        (["--timeout", "0"], "--timeout '0': expected a number of seconds above 0"),
        (["--timeout", "nan"], "--timeout 'nan': expected a number of seconds"),
        (["--grace", "-1"], "--grace '-1': expected a number of seconds"),
        (["--signal-to", "0"], "--signal-to '0': expected all or root"),
        (["--on-failure", "retry"], "'retry': expected abort or continue"),
        (["--tag-output=no"], "expected --tag-output alone"),
        (["--tagoutput"], "--tagoutput is not an option; did you mean --tag-output"),
        (["--hsots", "a"], "--hsots is not an option; did you mean --hosts"),
        (["--time", "5"], "--time is not an option; did you mean --timeout"),
        (["--hosts", "--", __file__], "--hosts needs a value"),
        (["-Z"], "-Z is not an option; use -n, "),
        (["--transport", ""], "--transport '': expected names"),
        (["--transport", "tcp,smoke", __file__], "'smoke'.*shm, tcp"),
        (["absent.py"], "no script 'absent.py' in .*-m module"),
        (["python3", "ring.py"], "no script 'ring.py'"),
        (["-m"], "-m needs a value"),
        ([], "no program to run; usage"),
    ],
)
def test_a_bad_command_line_names_the_value_and_what_would_do(words, message):
    with pytest.raises(ArgumentValueError, match=message):
        parse(words, {})


def test_a_bad_setting_is_reported_once_and_no_rank_starts(launcher):
    job = launcher.run("-n", 3, source="print('ran')", env={"AIOMPI_BUDGET": "lots"})
    assert (job.returncode, job.out) == (2, "")
    assert job.err.startswith("aiompi: AIOMPI_BUDGET='lots': expected a size")
    assert job.err.count("\n") == 1


def test_a_bad_algorithm_is_refused_before_any_rank_starts():
    with pytest.raises(ArgumentValueError, match="AIOMPI_ALGORITHMS has 'smoke'"):
        parse([__file__], {"AIOMPI_ALGORITHMS": "smoke"})


def test_help_lists_every_flag(launcher):
    job = launcher.run("--help")
    assert job.returncode == 0
    spellings = """-n -np --hosts --hostfile --rsh -x --transport --tag-output --timeout --stats
        --stall-after --trace --grace --signal-to --on-failure --help"""
    assert set(spellings.split()) <= set(job.out.replace(",", " ").split())


HEAVY = {"numpy", "asyncio", "uvloop", "msgpack", "logging", "difflib", "importlib.metadata"}


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import aiompi.launch.__main__", HEAVY),
        (
            "from aiompi.launch.options import parse; parse(['-m', 'x'], {})",
            HEAVY | {"shutil", "argparse"},
        ),
        ("import aiompi.launch.rank_main", {"numpy"}),
        (
            "import aiompi.launch.rank_main; from aiompi import run",
            {"json", "hashlib", "dataclasses", "aiompi.collectives.algorithms"},
        ),
        ("from aiompi import run", {"aiompi.testing", "multiprocessing", "importlib.metadata"}),
    ],
)
def test_starting_a_job_imports_only_what_it_needs(code, unwanted):
    code += "; import sys; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=30).split()
    if "asyncio.graph" in modules:  # from Python 3.14 on, asyncio itself imports this
        modules.remove("dataclasses")
    assert not unwanted & set(modules)


@pytest.mark.skipif(not is_compiled(), reason="only a full build has the library")
def test_the_library_holds_the_compiled_modules_that_every_rank_loads():
    code = """
import sys, aiompi.transports.shm.transport, aiompi.transports.tcp.transport
async def main(comm):
    print(*(m for m in sys.modules if getattr(sys.modules[m], "__file__", "").endswith(".so")))
aiompi.run(main)
"""
    modules = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=30).split()
    assert {name for name in modules if name.startswith("aiompi.")} == library.AT_START
