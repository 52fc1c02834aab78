"""The launcher as the users of ``mpirun`` and ``mpiexec`` type it."""

import os
import pstats
import pty
import sys
import tomllib
from pathlib import Path

import pytest

import aiompi
from aiompi.errors import ArgumentValueError
from aiompi.launch.binding import Topology, bindings
from aiompi.launch.options import parse

PYTHON = sys.executable


def read(line, environ=()):
    words = [{"P": __file__, "PYTHON": PYTHON}.get(word, word) for word in line.split()]
    return parse(words, dict(environ))


@pytest.mark.parametrize(
    ("line", "words", "python"),
    [
        ("python P -u", ["--", __file__, "-u"], []),
        ("PYTHON -u P", ["--", __file__], []),
        ("PYTHON -um tool -O", ["-m", "tool", "-O"], []),
        ("PYTHON -X dev -Oc pass a", ["-c", "pass", "a"], [PYTHON, "-X", "dev", "-O"]),
        ("PYTHON --version", [PYTHON, "--version"], []),
        ("-c 2 -c pass a", ["-c", "pass", "a"], []),
        ("--oversubscribe --allow-run-as-root -mpi4py -mtool", ["-m", "tool"], []),
        ("/bin/sh -c true", ["/bin/sh", "-c", "true"], []),
    ],
)
def test_python_code_is_found_behind_its_interpreter(line, words, python):
    assert read(line).setup.apps[0][:2] == (words, python)


def test_a_script_on_the_path_runs_with_the_interpreter_that_it_names(tmp_path):
    (other := tmp_path / "python3").symlink_to(PYTHON)
    tool = tmp_path / "tool"
    for shebang, expected in [
        (PYTHON, (["--", str(tool)], [])),
        (other, (["--", str(tool)], [str(other)])),
        ("/usr/bin/env python3", (["--", str(tool)], [])),
        ("/bin/sh", ([str(tool)], [])),
    ]:
        tool.write_text(f"#!{shebang}\n")
        tool.chmod(0o755)
        assert read("tool", {"PATH": str(tmp_path)}).setup.apps[0][:2] == expected


def test_each_command_has_its_own_ranks_directory_and_variables():
    options = read("-x A=1 -env B -2 -wdir / P x : -n 2 -x C=3 -genv D 4 -env E=5 -m tool")
    assert [app[2:] for app in options.setup.apps] == [
        (1, "/", {"B": "-2"}),
        (2, "", {"C": "3", "E": "5"}),
    ]
    assert options.environment == {"A": "1", "D": "4"}
    assert [options.setup.appnum(rank) for rank in range(options.ranks)] == [0, 1, 1]


@pytest.mark.parametrize(
    ("line", "hosts"),
    [
        ("-host a:3,b -ppn 2 P", "aabb"),
        ("-H a,a,b --npernode 2 -n 5 P", "aabba"),
        ("-hosts a,b --map-by ppr:2:node P", "aabb"),
        ("--host a:3,b --map-by node -n 6 P", "abaaab"),
        ("-host a:2,b:2 P : -n 2 P", "aab"),
        ("-host a P : -host b:2 P : P", "abba"),
    ],
)
def test_ranks_are_placed_on_hosts(line, hosts):
    options = read(line)
    assert ("".join(options.hosts), options.ranks) == (hosts, len(hosts))


@pytest.mark.parametrize("flag", ["-f", "-machinefile", "--machinefile", "-hostfile"])
def test_every_spelling_of_the_host_file_is_read(flag, tmp_path):
    (tmp_path / "hosts").write_text("a:2\n")
    assert parse([flag, str(tmp_path / "hosts"), __file__], {}).hosts == ("a", "a")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("P :", "no program to run"),
        ("P : absent.py", "no script 'absent.py'"),
        ("-wdir /no/where P", "no such directory"),
        ("-n 2 --stdin 2 P", "last rank is 1"),
        ("--bind-to cor P", "expected hwthread, core"),
        ("-env A", "-env needs a value"),
        ("-env AIOMPI_BUDGET lots P", "expected a size"),
        ("-mca btl self P", "-mca is not an option"),
        ("--mca btl self P", "--transport and AIOMPI_. settings in place of MCA"),
        ("--rankfile ranks P", "--map-by and --bind-to in place of a rankfile"),
        ("--profile P", "and then the program"),
        ("--profile out /bin/sh", "not a Python program"),
        ("--output xml P", "expected tag, dir=DIR"),
    ],
)
def test_a_mistake_is_refused(line, message):
    with pytest.raises(ArgumentValueError, match=message):
        read(line)


def test_version_needs_no_program(capsys):
    with pytest.raises(SystemExit) as ended:
        read("--use-hwthread-cpus --version")
    assert not ended.value.code
    assert capsys.readouterr().out == f"aiompirun (aiompi) {aiompi.__version__}\n"


@pytest.fixture(scope="module")
def sysfs(tmp_path_factory):
    """2 sockets of 2 NUMA nodes of 2 cores. Core ``n`` has the CPUs ``n`` and ``n + 8``."""
    root = tmp_path_factory.mktemp("cpu")
    for cpu in range(16):
        for name, cores in [
            ("topology/thread_siblings_list", 1),
            (f"node{cpu % 8 // 2}/cpulist", 2),
            ("topology/core_siblings_list", 4),
        ]:
            first = cpu % 8 // cores * cores
            (file := root / f"cpu{cpu}" / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{first}-{first + cores - 1},{first + 8}-{first + cores + 7}\n")
    return str(root)


@pytest.mark.parametrize(
    ("bind_to", "map_by", "expected"),
    [
        ("hwthread", "", "0 8 1"),
        ("hwthread", "core", "0 1 2 3 4 5 6 7 8"),
        ("core", "", "08 19 2a 3b 4c 5d 6e 7f 08"),
        ("core", "node", "08 19"),
        ("core", "socket", "08 4c 19 5d"),
        ("core", "numa:OVERSUBSCRIBE", "08 2a 4c 6e 19"),
        ("core", "ppr:2:package", "08 19 4c 5d 2a"),
        ("core:2", "", "0189 23ab"),
        ("core", "core:2", "08 2a"),
        ("", "socket:PE=2", "0189 45cd 23ab"),
        ("", "core:PE=3", "01289a 345bcd"),
        ("", "numa", "0189 23ab"),
        ("socket", "", "012389ab 4567cdef"),
        ("socket", "numa", "012389ab 012389ab 4567cdef"),
        ("node", "", "0123456789abcdef"),
    ],
)
def test_ranks_are_mapped_and_bound(sysfs, bind_to, map_by, expected):
    wanted = [{int(digit, 16) for digit in word} for word in expected.split()]
    assert bindings(Topology(range(16), sysfs), len(wanted), bind_to, map_by) == wanted


def test_binding_keeps_to_the_allowed_cpus_and_needs_no_sysfs(sysfs, tmp_path):
    assert bindings(Topology({3, 4, 12}, sysfs), 3, "core", "") == [{3}, {4, 12}, {3}]
    assert bindings(Topology({1, 2}, str(tmp_path)), 2, "core", "numa") == [{1}, {2}]
    assert bindings(Topology({1, 2}, sysfs), 2, "none", "socket") is None
    assert bindings(Topology({1, 2}, sysfs), 2, "", "node") is None


def test_aiompirun_runs_commands_of_every_kind_as_one_job(launcher):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    module, function = project["project"]["scripts"]["aiompirun"].split(":")
    here = launcher.directory
    (here / "aiompirun").write_text(f"from {module} import {function}\n{function}()")
    (here / "sub").mkdir()
    program = here / launcher.write("""
        import aiompi
        from aiompi.runtime.session import usable_cores
        async def main(comm):
            appnums = await comm.allgather(comm.Get_attr(aiompi.APPNUM))
            facts = [os.path.basename(os.getcwd()) == "sub", "/extra" in sys.path, sys.stdin.read()]
            print(appnums, *facts, len(os.sched_getaffinity(0)), usable_cores())
        aiompi.run(main)
    """)
    flags = "-l --stdin 1 --bind-to hwthread --report-bindings -errfile-pattern logs/%r -wdir sub"
    job = launcher.start_command(
        *(PYTHON, "aiompirun", *flags.split(), "python", program),
        *(":", "-env", "PYTHONPATH", "/extra", program),
        *(":", "sh", "-c", '"$0" "$1"; true', PYTHON, program),
    ).finish(b"typed")
    cores = len(os.sched_getaffinity(0))
    assert (job.returncode, job.err) == (0, "")
    assert job.lines == [
        f"[0] [0, 1, 2] True False  1 {cores}",
        f"[1] [0, 1, 2] False True typed 1 {cores}",
        f"[2] [0, 1, 2] False False  1 {cores}",
    ]
    assert "rank 2 on" in (here / "logs" / "2").read_text()


def test_a_program_of_another_mpi_that_finalizes_has_not_failed(launcher):
    script = "for each in barrier_in finalize; do echo cmd=$each >&$PMI_FD; read -u $PMI_FD; done"
    job = launcher.run("-n", 2, "bash", "-c", script)
    assert (job.returncode, job.err) == (0, "")


@pytest.mark.parametrize("hosts", [(), ("-host", "localhost:2")])
def test_each_rank_gets_a_profile_and_its_output_files(launcher, hosts):
    flags = "-n 2 -l --stdin 1 --profile profiles --output dir=out:copy -errfile-pattern errors"
    source = """
        def work():
            print(rank, sys.stdin.read(), end="")
            print("error", rank, file=sys.stderr)
        work()
    """
    job = launcher.run(*hosts, *flags.split(), source=source, data=b"typed")
    assert (job.returncode, job.lines) == (0, ["[0] 0 ", "[1] 1 typed"])
    here = launcher.directory
    assert [each.read_text() for each in sorted(here.glob("out/*/*/stdout"))] == ["0 ", "1 typed"]
    assert sorted((here / "errors").read_text().splitlines()) == ["[0] error 0", "[1] error 1"]
    for rank in range(2):
        profile = pstats.Stats(str(here / "profiles" / f"rank-{rank}.prof"))
        assert "work" in profile.get_stats_profile().func_profiles


@pytest.mark.parametrize("hosts", [(), ("-host", "localhost:2")])
def test_ranks_at_a_breakpoint_get_the_terminal_in_turn(launcher, hosts):
    source = """
        value = 10
        breakpoint()
        print("rank", rank, "has", value)
    """
    ours, theirs = pty.openpty()
    with open(ours, "wb", 0) as keyboard, open(theirs) as terminal:
        job = launcher.start(*hosts, "-n", 2, source=source, stdin=terminal)
        seen = ""
        for _ in range(2):
            seen += job.read_until("(Pdb) ")
            keyboard.write(b"!value += rank + 1\n")
            seen += job.read_until("(Pdb) ")
            keyboard.write(b"continue\n")
        job.finish()
    assert job.returncode == 0
    for rank in range(2):
        assert f"rank {rank} has {11 + rank}" in seen + job.out
        assert f"rank {rank} is at a breakpoint" in job.err


def test_the_debugger_takes_no_more_piped_input_than_it_needs(launcher):
    source = """
        if rank == 1:
            breakpoint()
            rank += 6
            open("done", "w").close()
        else:
            open("done").read()
            print("left:", input())
    """
    os.mkfifo(launcher.directory / "done")
    steps = b"next\n" * (2 if sys.version_info >= (3, 13) else 1)  # pdb stops a line earlier
    job = launcher.run(
        "-n", 2, "python", "-E", source=source, data=steps + b"p rank * 6\nc\nmine\n"
    )
    assert job.returncode == 0
    assert "(Pdb) 42" in job.out
    assert "left: mine" in job.out
