"""Runs the real launcher, with a time limit, and checks that it leaves no process behind.

These tests can't use the ``ranks`` marker, which stands on the launcher and hides what it prints.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path

import pytest

from aiompi._util import syscalls

LIMIT = 30
MARK = "LAUNCH_TEST_MARK"
PRELUDE = """\
import os, signal, sys, time
from aiompi import bootstrap
rank, size = bootstrap.identity()
def forever():
    while True:
        time.sleep(0.05)
"""


class Job(subprocess.Popen):
    """A running launcher."""

    def read_until(self, text, count=1, fd=None):
        """Read standard output, or ``fd``, until ``text`` has appeared ``count`` times."""
        fd, seen = self.stdout.fileno() if fd is None else fd, b""
        while seen.count(text.encode()) < count:
            assert select.select([fd], [], [], LIMIT)[0], f"no {text!r} in {seen!r}"
            byte = os.read(fd, 1)
            assert byte, f"the output ended with no {text!r} in {seen!r}"
            seen += byte
        return seen.decode()

    def finish(self, data=None, limit=LIMIT):
        """Wait for the end, and set ``raw``, ``out``, ``lines`` and ``err`` from what is unread."""
        out, err = self.communicate(data, timeout=limit)
        self.raw = out or b""
        self.out, self.err = self.raw.decode(errors="replace"), (err or b"").decode()
        self.lines = sorted(self.out.splitlines())
        return self


def heed_signals():
    """Undo what a shell's ``&`` or ``nohup`` may have done to pytest, and so to the launcher."""
    for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP):
        signal.signal(number, signal.SIG_DFL)


class Launcher:
    """Starts jobs in one directory, and knows their processes by a mark in the environment."""

    def __init__(self, directory):
        self.directory = directory
        self.jobs = []
        self._mark = uuid.uuid4().hex

    def write(self, source):
        """Write ``program.py``, and give its name."""
        (self.directory / "program.py").write_text(PRELUDE + textwrap.dedent(source))
        return "program.py"

    def start(self, *arguments, source=None, python=(), within=(), **options):
        """Start the launcher. ``source`` is written to ``program.py``, which ends the command."""
        if source is not None:
            arguments = (*arguments, self.write(source))
        command = [*within, sys.executable, *python, "-m", "aiompi.launch", *arguments]
        return self.start_command(*command, **options)

    def start_command(self, *command, env=(), **popen):
        """Start any command, such as another launcher."""
        environment = {**os.environ, MARK: self._mark, **dict(env)}
        environment.pop("PYTHONUNBUFFERED", None)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        job = Job(
            list(map(str, command)),
            cwd=self.directory,
            env=environment,
            start_new_session=True,
            **pipes | {"preexec_fn": heed_signals} | popen,
        )
        self.jobs.append(job)
        return job

    def run(self, *arguments, data=None, **options):
        return self.start(*arguments, **options).finish(data)

    def processes(self):
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if f"{MARK}={self._mark}".encode() in path.read_bytes():
                    found.append(int(path.parent.name))
        return found

    def survivors(self, patience=LIMIT / 3):
        """The processes that don't end by themselves. They are killed."""
        left = []
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError), open(syscalls.pidfd_open(pid)) as handle:
                if not select.select([handle], [], [], 0 if left else patience)[0]:
                    syscalls.pidfd_send_signal(handle.fileno(), signal.SIGKILL)
                    left.append(pid)
        return left


@pytest.fixture
def launcher(tmp_path):
    launcher = Launcher(tmp_path)
    yield launcher
    for job in launcher.jobs:
        with job:
            job.kill()
    assert not launcher.survivors()
