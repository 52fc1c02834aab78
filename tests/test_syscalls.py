"""The Linux calls that are made through ctypes."""

import os
import select
import signal
import subprocess

import pytest

from aiompi import syscalls


def test_a_memory_descriptor_has_its_name_and_is_not_inherited():
    with open(syscalls.memfd_create("probe")) as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:probe")
        assert not os.get_inheritable(file.fileno())


def test_a_process_descriptor_signals_its_process_and_tells_of_its_end():
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child,
        open(syscalls.pidfd_open(child.pid)) as handle,
    ):
        syscalls.pidfd_send_signal(handle.fileno(), signal.SIGTERM)
        assert select.select([handle], [], [], 30)[0]
        assert child.wait() == -signal.SIGTERM
        with pytest.raises(ProcessLookupError):
            syscalls.pidfd_send_signal(handle.fileno(), signal.SIGTERM)


def test_moving_to_a_core_binds_nothing():
    allowed = os.sched_getaffinity(0)
    for index in range(8):
        syscalls.move_to_core(index, 8)
        assert os.sched_getaffinity(0) == allowed
