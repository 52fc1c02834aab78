"""How jobs end: failures, signals and the time limit."""

import os
import resource
import signal

import pytest

CLEAN_UP = """
    try:
        print("ready")
        forever()
    finally:
        print("cleaned", rank)
"""
STUBBORN = """
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os.write(1, b"ignored\\n"))
    print("ready")
"""


def test_an_exception_ends_the_job_with_its_rank_and_the_programs_frames(launcher):
    source = """
        if rank == 1:
            print("last words", file=sys.stderr)
            raise KeyError("boom")
        forever()
    """
    job = launcher.run("-n", 3, source=source)
    assert job.returncode == 1
    assert job.err.startswith("last words\naiompi: rank 1 failed\nTraceback")
    assert job.err.endswith("KeyError: 'boom'\n")
    assert job.err.count("  File ") == 1


@pytest.mark.parametrize(
    ("end", "status", "message"),
    [
        ("sys.exit(3)", 3, "exited with status 3\n"),
        ("sys.exit('no input')", 1, "exited with status 1\nno input\n"),
        ("os._exit(4)", 4, "exited with status 4\n"),
        ("os.kill(os.getpid(), 9)", 137, "was killed by SIGKILL\n"),
        ("bootstrap.current().abort(7)", 7, "called Abort(7)\n"),
    ],
)
def test_a_rank_that_ends_badly_gives_the_job_its_status(launcher, end, status, message):
    job = launcher.run("-n", 2, source=f"forever() if rank == 0 else {end}")
    assert (job.returncode, job.err) == (status, f"aiompi: rank 1 {message}")


def test_a_crash_shows_the_python_stack(launcher):
    source = """
        import resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        def culprit():
            signal.raise_signal(signal.SIGSEGV)
        culprit()
    """
    job = launcher.run(source=source)
    assert job.returncode == 139
    assert job.err.startswith("aiompi: rank 0 was killed by SIGSEGV\n")
    assert "in culprit" in job.err
    assert "rank.py" not in job.err


def test_a_failure_kills_what_will_not_end_children_included(launcher):
    source = """
        import threading
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if os.fork() == 0:
            forever()
        threading.Thread(target=forever).start()
        assert rank == 0
    """
    job = launcher.run("-n", 2, "--grace", 0.1, source=source)
    assert job.returncode == 1
    assert not launcher.survivors()


def test_an_excepthook_that_aborts_gives_the_status(launcher):
    source = """
        import aiompi.blocking as MPI
        sys.excepthook = lambda *_: MPI.COMM_WORLD.Abort(4)
        MPI.COMM_WORLD.Barrier()
        if rank == 0:
            raise ValueError
        MPI.COMM_WORLD.recv()
    """
    assert launcher.run("-n", 2, source=source).returncode == 4


def test_the_programs_own_excepthook_is_called(launcher):
    source = """
        sys.excepthook = lambda kind, *_: print("hook", kind.__name__)
        raise KeyError
    """
    job = launcher.run(source=source)
    assert (job.returncode, job.out) == (1, "hook KeyError\n")


def test_ctrl_c_runs_finally_blocks_and_exits_130(launcher):
    job = launcher.start("-n", 2, source=CLEAN_UP)
    job.read_until("ready\n", 2)
    os.killpg(job.pid, signal.SIGINT)
    job.finish()
    assert (job.returncode, job.lines, job.err) == (130, ["cleaned 0", "cleaned 1"], "")


def test_a_second_ctrl_c_kills(launcher):
    job = launcher.start("--grace", 600, source=STUBBORN + "    forever()")
    job.read_until("ready\n")
    job.send_signal(signal.SIGINT)
    job.read_until("ignored\n")
    job.send_signal(signal.SIGINT)
    assert job.finish().returncode == 130


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_rank_that_ignores_a_signal_is_killed_after_the_grace_period(launcher, number):
    job = launcher.start("--grace", 0.1, source=STUBBORN + "    forever()")
    job.read_until("ready\n")
    job.send_signal(number)
    assert job.finish().returncode == 128 + number
    assert "killing rank 0" in job.err


def test_under_signal_to_root_a_service_drains_and_stops_its_workers(launcher, tmp_path):
    os.mkfifo(tmp_path / "stop")
    source = """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
        print("ready")
        if rank == 0:
            signal.sigwait([signal.SIGINT])
        open("stop", "w" if rank == 0 else "r").close()
        print(rank, "stopped", signal.sigpending())
    """
    job = launcher.start("-n", 2, "--signal-to", "root", source=source)
    job.read_until("ready\n", 2)
    os.killpg(job.pid, signal.SIGINT)
    job.finish()
    assert (job.returncode, job.lines) == (0, ["0 stopped set()", "1 stopped set()"])


def test_ctrl_z_stops_the_job_until_it_is_continued(launcher):
    job = launcher.start(source="print('ready'); print(input())")
    job.read_until("ready\n")
    job.send_signal(signal.SIGTSTP)
    assert os.WIFSTOPPED(os.waitpid(job.pid, os.WUNTRACED)[1])
    job.send_signal(signal.SIGCONT)
    assert job.finish(b"resumed\n").out == "resumed\n"


def test_no_rank_or_child_outlives_a_killed_launcher(launcher):
    job = launcher.start("-n", 2, source="\n    os.fork()" + STUBBORN + "    forever()")
    job.read_until("ready", 4)
    job.kill()
    assert not launcher.survivors()


def test_running_out_of_descriptors_gives_one_error_and_leaves_no_rank(launcher):
    job = launcher.run(
        *("-n", 50),
        source="forever()",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32)),
    )
    assert job.returncode == 1
    assert job.err.startswith("aiompi: can't start rank")
    assert job.err.count("\n") == 1


def test_the_time_limit_reports_on_the_ranks_and_exits_124(launcher):
    job = launcher.run("--timeout", 0.01, source="forever()")
    assert job.returncode == 124
    assert job.err.startswith("aiompi: timed out after 0.01 s\nrank 0: has not joined the job\n")


def test_a_time_limit_does_not_delay_a_job_that_finishes(launcher):
    assert launcher.run("--timeout", 1e9, source="pass").returncode == 0
