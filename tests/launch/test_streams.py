"""Standard input and output of real ranks."""

import fcntl
import os
import pty
import random
import signal
import subprocess
import termios
import zlib

import pytest

FLOOD = """
    while True:
        print("x" * 1000)
"""


@pytest.mark.parametrize("stderr", [subprocess.PIPE, subprocess.STDOUT])
def test_lines_stay_whole_and_in_order(launcher, stderr):
    source = """
        for n in range(300):
            print(n, str(rank) * (100_000 if n % 50 == 0 else 50), "end")
            print(n, "error", file=sys.stderr)
    """
    job = launcher.run("-n", 3, "--tag-output", source=source, stderr=stderr)
    lines = (job.out + job.err).splitlines()
    assert len(lines) == 1800
    for rank in "012":
        own = [line[4:] for line in lines if line.startswith(f"[{rank}] ")]
        assert [line for line in own if line.endswith("end")] == [
            f"{n} {rank * (100_000 if n % 50 == 0 else 50)} end" for n in range(300)
        ]
        assert [line for line in own if "error" in line] == [f"{n} error" for n in range(300)]


def test_binary_input_and_output_of_any_size_pass_unchanged(launcher):
    data = random.Random(1).randbytes(5_000_000).replace(b"\n", b"", 15_000)
    source = """
        import shutil
        shutil.copyfileobj(sys.stdin.buffer, sys.stdout.buffer)
    """
    job = launcher.run("-n", 2, source=source, data=data)
    assert (len(job.raw), zlib.crc32(job.raw)) == (len(data), zlib.crc32(data))


def test_output_and_a_prompt_show_while_the_rank_runs(launcher):
    source = """
        print("hello")
        print("name? ", end="")
        print("bye", sys.stdin.readline().strip())
    """
    job = launcher.start(source=source)
    assert job.read_until("name? ") == "hello\nname? "
    assert job.finish(b"Ada\n").out == "bye Ada\n"


def test_a_terminal_reaches_rank_0_and_its_ctrl_c_arrives_once(launcher):
    source = """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        print(rank, sys.stdin.isatty(), input("name? ") if rank == 0 else "-", "ready")
        print("from the launcher:", signal.sigwaitinfo([signal.SIGINT]).si_pid == os.getppid())
        assert os.getpgrp() != os.getpgid(os.getppid())
        raise KeyboardInterrupt
    """
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", 0) as keys, open(terminal, "rb") as stdin:
        job = launcher.start(
            *("-n", 2),
            source=source,
            stdin=stdin,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        keys.write(b"Ada\n")
        seen = job.read_until("ready\n", 2)
        keys.write(b"\x03")
        job.finish()
    assert "0 True Ada ready" in seen
    assert "1 False - ready" in seen
    assert (job.returncode, job.err, job.lines) == (130, "", ["from the launcher: True"] * 2)


def test_a_reader_that_goes_away_ends_the_job_quietly(launcher):
    job = launcher.start("-n", 2, source=FLOOD)
    job.read_until("\n")
    job.stdout.close()
    assert (job.wait(30), job.stderr.read()) == (141, b"")


def test_output_that_cannot_be_written_fails_the_job(launcher):
    with open("/dev/full", "wb") as full:
        job = launcher.run(source="print('lost')", stdout=full)
    assert job.returncode == 1
    assert "can't write the job's output: No space left" in job.err


def test_a_stalled_reader_holds_back_the_ranks_but_not_the_launcher(launcher):
    source = """
        import asyncio, select
        os.set_blocking(1, False)
        while select.select([], [1], [], 0.2)[1]:
            os.write(1, b"x" * 4095 + b"\\n")
        link = bootstrap.current()
        asyncio.run(link.enter(b"card %d" % rank, list))
        print(link.card(1 - rank), file=sys.stderr)
        forever()
    """
    job = launcher.start("-n", 2, source=source)
    job.read_until("card", 2, fd=job.stderr.fileno())
    job.send_signal(signal.SIGTERM)
    assert job.wait(30) == 143


def test_a_reader_that_is_late_and_non_blocking_loses_nothing(launcher):
    source = """
        print("x" * 500_000)
        print("printed", file=sys.stderr)
    """
    job = launcher.start(source=source, preexec_fn=lambda: os.set_blocking(1, False))
    job.read_until("printed", fd=job.stderr.fileno())
    assert len(job.finish().out) == 500_001


def test_a_job_runs_with_its_standard_descriptors_closed(launcher):
    source = "print(sys.stdin.read()); sys.exit(5)"
    assert launcher.run(source=source, preexec_fn=lambda: os.closerange(0, 3)).returncode == 5
