"""A rank runs its program as ``python`` would."""

import os
import subprocess
import sys
import zipfile

import pytest

SHOW = """\
import sys
print(sys.argv, sys.path[:2], __name__, __package__, __spec__ and __spec__.name, sorted(globals()))
print(__file__, vars(sys.modules["__main__"]) is globals(), type(__builtins__), __doc__)
"""


@pytest.mark.parametrize(
    "program", [["tool/show.py"], ["-m", "tool.show"], ["-m", "tool"], ["tool"], ["tool.zip"]]
)
def test_a_program_sees_what_it_would_under_python(launcher, tmp_path, program):
    (tmp_path / "tool").mkdir()
    for name in ("show.py", "__main__.py"):
        (tmp_path / "tool" / name).write_text(SHOW)
    with zipfile.ZipFile(tmp_path / "tool.zip", "w") as bundle:
        bundle.writestr("__main__.py", SHOW)
    command = [*program, "-n", "two words", "$HOME", ""]
    plain = subprocess.check_output([sys.executable, *command], cwd=tmp_path, text=True, timeout=30)
    job = launcher.run(*command)
    assert (job.out, job.err) == (plain, "")


def test_each_rank_knows_its_place_and_gets_the_settings(launcher):
    source = "print(rank, size, os.environ['AIOMPI_GRACE'], os.environ['AIOMPI_TRANSPORTS'])"
    job = launcher.run("-n", 3, "--grace", 2, "--transport", "tcp", source=source)
    assert (job.returncode, job.lines) == (0, ["0 3 2 tcp", "1 3 2 tcp", "2 3 2 tcp"])


def test_a_given_variable_is_there_when_python_starts(launcher):
    source = "print(sys.flags.optimize, sys.flags.dev_mode, '_AIOMPI_RESTARTED' in os.environ)"
    job = launcher.run("-n", 2, "-x", "PYTHONOPTIMIZE=2", source=source, python=["-X", "dev"])
    assert (job.lines, job.err) == (["2 True False"] * 2, "")


def test_interpreter_flags_are_passed_on_and_the_launcher_is_clean_under_them(launcher):
    source = "print(sys.flags.dev_mode, sys.flags.optimize, 'error' in sys.warnoptions)"
    job = launcher.run(source=source, python=["-X", "dev", "-O", "-W", "error"])
    assert (job.returncode, job.out, job.err) == (0, "True 1 True\n", "")


def test_a_script_is_read_in_the_encoding_that_it_declares(launcher, tmp_path):
    (tmp_path / "old.py").write_bytes(b"# coding: latin-1\r\nprint(ord('\xe9'))\r\n")
    assert launcher.run("old.py").out == "233\n"


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (["-n", 2, "-m", "absent.tool"], "no module 'absent.tool'"),
        (["-m", "email"], "package 'email' has no __main__.py"),
        (["."], "has no __main__.py"),
    ],
)
def test_a_missing_program_is_reported_once(launcher, program, message):
    job = launcher.run(*program)
    assert job.returncode == 2
    assert message in job.err
    assert job.err.count("\n") == 1


def test_a_syntax_error_is_shown_once(launcher):
    job = launcher.run("-n", 2, source="def broken(:")
    assert job.returncode == 1
    assert job.err.count("def broken(:") == 1
    assert "Traceback" not in job.err


def test_multiprocessing_can_spawn_a_function_of_the_script(launcher):
    source = """
        import multiprocessing
        def place():
            return bootstrap.identity()
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(rank, pool.apply(place))
    """
    assert launcher.run("-n", 2, source=source).lines == ["0 (0, 1)", "1 (0, 1)"]


def test_a_subprocess_inherits_nothing_of_the_job(launcher):
    child = "import os; print(os.listdir('/proc/self/fd'), [n for n in os.environ if 'PMI' in n])"
    source = f"""
        import subprocess
        subprocess.run([sys.executable, "-c", {child!r}], close_fds=False)
    """
    # The fourth descriptor is the listing's own.
    assert launcher.run(source=source).out == "['0', '1', '2', '3'] []\n"


def test_a_forked_child_is_a_job_of_its_own_and_fails_alone(launcher):
    source = """
        import asyncio
        link = bootstrap.current()
        asyncio.run(link.enter(b"card", list))
        if (child := os.fork()) == 0:
            print(bootstrap.identity(), bootstrap.current().size, len(os.listdir("/proc/self/fd")))
            link.leave(clean=False)
            raise KeyError("only the child")
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), link.card(1 - rank))
        link.leave(clean=True)
    """
    job = launcher.run("-n", 2, source=source)
    assert (job.returncode, job.lines) == (0, ["(0, 1) 1 4"] * 2 + ["1 b'card'"] * 2)
    assert job.err.count("KeyError: 'only the child'") == 2
    assert "aiompi:" not in job.err


def test_a_child_that_outlives_its_rank_does_not_hold_up_the_launcher(launcher):
    source = """
        if os.fork() == 0:
            forever()
        print("done")
    """
    job = launcher.run(source=source)
    assert (job.returncode, job.out) == (0, "done\n")
    assert len(launcher.survivors(patience=0)) == 1


def test_a_job_leaves_nothing_on_disk(launcher, tmp_path):
    launcher.run("-n", 2, source="os.kill(os.getpid(), 9)", env={"TMPDIR": str(tmp_path)})
    assert os.listdir(tmp_path) == ["program.py"]


@pytest.mark.parametrize(
    "holder", ["logging.getLogger().addFilter(Held.method)", "typing.List[Held]", "del Held"]
)
def test_an_unclosed_file_is_written_even_if_a_preloaded_module_holds_the_globals(
    launcher, tmp_path, holder
):
    source = f"""
        import logging, typing
        result = open({str(tmp_path / "result")!r}, "w")
        result.write("written")
        class Held:
            def method(self): ...
        {holder}
    """
    assert launcher.run(source=source).returncode == 0
    assert (tmp_path / "result").read_text() == "written"
