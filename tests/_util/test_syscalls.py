"""The Linux calls that are made through ctypes."""

import contextlib
import errno
import math
import os
import select
import signal
import subprocess

import pytest

from aiompi._util import syscalls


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


def test_leaving_a_core_excludes_one_for_a_moment_and_binds_nothing(monkeypatch):
    allowed, masks, set_mask = os.sched_getaffinity(0), [], os.sched_setaffinity

    def record(pid, mask):
        masks.append(mask)
        set_mask(pid, mask)

    monkeypatch.setattr(os, "sched_setaffinity", record)
    syscalls.leave_core()
    assert list(map(len, masks)) == ([len(allowed) - 1, len(allowed)] if len(allowed) > 1 else [])
    assert os.sched_getaffinity(0) == allowed


def test_a_refused_move_is_no_error(monkeypatch):
    refused = []

    def refuse(pid, mask):
        refused.append(mask)
        raise PermissionError

    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {10_000, 10_001})
    monkeypatch.setattr(os, "sched_setaffinity", refuse)
    syscalls.leave_core()
    syscalls.move_to_core(1, 2)
    assert refused == [{10_000, 10_001}, {10_001}]


@pytest.mark.parametrize("refusal", [None, errno.ENOSYS, errno.EPERM])
@pytest.mark.parametrize("is_child", [True, False])
def test_an_exit_is_seen_with_or_without_pidfd(monkeypatch, refusal, is_child):
    def refuse(_pid):
        raise OSError(refusal, os.strerror(refusal))

    if refusal:
        monkeypatch.setattr(syscalls, "pidfd_open", refuse)
    script = "echo $$; exec cat" if is_child else "exec 3<&0; cat <&3 & echo $!; exec cat"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", script], **pipes) as child:
        with contextlib.closing(syscalls.ExitWatch(int(child.stdout.readline()))) as watch:
            assert not watch.wait(0.02)
            watch.kill()
            assert watch.wait(30)
            watch.kill()
        child.stdin.close()
        assert child.wait(30) == (-signal.SIGKILL if is_child else 0)
    with pytest.raises(ProcessLookupError):
        syscalls.ExitWatch(child.pid)


V1 = {"cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("member", "root", "kind", "files", "cores"),
    [
        ("0::/", "/", "cgroup2 none rw", {"cpu.max": "150000 100000\n"}, 1.5),
        ("0::/a", "/", "cgroup2 none rw", {"a/cpu.max": "max 100000\n"}, math.inf),
        ("0::/a/b", "/", "cgroup2 none rw", {"a/cpu.max": "1 2\n", "a/b/cpu.max": "4 1\n"}, 0.5),
        ("0::/a", "/", "cgroup2 none rw", {"b/cpu.max": "1 2\n"}, math.inf),
        ("0::/a/b", "/a", "cgroup2 none rw", {"b/cpu.max": "2 1\n"}, 2),
        ("3:cpu,cpuacct:/a", "/a", "cgroup none rw,cpu", V1 | {"cpu.cfs_quota_us": "200000\n"}, 2),
        ("3:cpu:/", "/", "cgroup none rw,cpu", V1 | {"cpu.cfs_quota_us": "-1\n"}, math.inf),
    ],
)
def test_the_cpu_quota_is_the_least_of_the_cgroups_above(
    tmp_path, member, root, kind, files, cores
):
    (tmp_path / "cgroup").write_text(f"4:memory:/b\n{member}\n")
    (tmp_path / "mountinfo").write_text(
        f"1 0 8:1 / / rw - ext4 /dev/sda rw\n2 1 0:9 {root} {tmp_path}/fs rw shared:4 - {kind}\n"
    )
    for name, text in files.items():
        (tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "fs" / name).write_text(text)
    assert syscalls.cpu_quota(str(tmp_path)) == cores
