"""A job that dies or hangs is reported, and leaves no process behind."""

import os
import select
import sys

import pytest

from aiompi._util import syscalls
from aiompi.bench import job as job_module
from aiompi.bench.job import JobCommand, JobError, serving, time_to_completion

# Its one rank has a session of its own, as under MPICH, and runs the code that it is sent.
LAUNCHER = """
import json, os, socket, sys, time
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
os.setsid()
driver = socket.socket(socket.AF_UNIX)
driver.connect(sys.argv[1])
driver.sendall(b"%d\\n" % os.getpid())
for line in driver.makefile():
    driver.sendall(json.dumps(eval(json.loads(line)["code"])).encode() + b"\\n")
"""


def python(program: str, cores: int | None = None) -> JobCommand:
    return JobCommand("mock", [sys.executable, "-c", program], ranks=1, cores=cores)


def test_ranks_answer_and_then_leave_by_themselves() -> None:
    with serving(python(LAUNCHER), timeout=20) as job:
        assert job.ask(code="6 * 7") == [42]
    assert job.launcher.returncode == 0


def test_a_crowded_job_is_confined_and_the_driver_is_not() -> None:
    before = os.sched_getaffinity(0)
    with serving(python(LAUNCHER, cores=1), timeout=20) as job:
        assert job.ask(code="len(os.sched_getaffinity(0))") == [1]
        assert os.sched_getaffinity(0) == before


def test_a_death_is_reported_with_its_traceback() -> None:
    with (
        serving(python(LAUNCHER), timeout=20) as job,
        pytest.raises(JobError, match=r"(?s)mock ended with status 1.*ZeroDivisionError"),
    ):
        job.ask(code="1 / 0")


def test_a_death_before_the_first_word_is_reported() -> None:
    with pytest.raises(JobError, match="status 3"), serving(python("exit(3)"), timeout=20):
        pass


def test_a_missing_launcher_is_reported() -> None:
    with pytest.raises(JobError, match="mock could not start"):
        time_to_completion(JobCommand("mock", ["/nonexistent/mpiexec"], ranks=1), timeout=20)


def test_a_failed_launch_has_no_time() -> None:
    with pytest.raises(JobError, match="status 3"):
        time_to_completion(python("exit(3)"), timeout=20)


def test_a_hung_rank_is_reported_and_killed(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(job_module, "EXIT_TIMEOUT", 0.2)
    with serving(python(LAUNCHER), timeout=20) as job:
        rank = syscalls.pidfd_open(*job.ask(code="os.getpid()"))
        job.timeout = 0.1
        with pytest.raises(JobError, match=r"no answer within 0\.1 s"):
            job.ask(code="time.sleep(60)")
    assert select.select([rank], [], [], 10)[0] == [rank]
    os.close(rank)
