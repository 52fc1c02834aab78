"""The launcher with real agents, behind a remote shell that stays on this host.

Like ssh, that shell starts elsewhere, forgets the environment and hands its command to ``sh``.
"""

import ctypes
import errno
import json
import os
import select
import signal
import struct
import sys
from pathlib import Path

import pytest

from .conftest import LIMIT, MARK

pytestmark = pytest.mark.slow
RSH = f"""#!/bin/sh
host=$1; shift
echo "${{HOST:-launcher}} $host" >> logins
case $HOST:$host in ?*:private) echo "Permission denied" >&2; exit 255;; esac
case $host in
down) echo "ssh: connect to host down port 22: No route to host" >&2; exit 255;;
mute) exec sleep 600;;
bare) exec sh -c "$(echo "$*" | sed 's|^exec |exec /absent|')";;
old) echo; echo "aiompi agent 0.0.1"; exec cat > /dev/null;;
esac
printf 'Welcome to %s' "$host"
cd /
exec env -i PATH="$PATH" {MARK}="${MARK}" HOST="$host" sh -c "$*"
"""


@pytest.fixture
def start(launcher):
    rsh = launcher.directory / "remote shell"
    rsh.write_text(RSH)
    rsh.chmod(0o755)

    def start(hosts, *arguments, env=(), **options):
        env = {"AIOMPI_INTERFACE": "lo", **dict(env)}
        flags = ("--hosts", hosts, "--rsh", f"'{rsh}'")
        return launcher.start(*flags, *arguments, env=env, **options)

    return start


def state_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def test_a_job_gets_its_arguments_variables_directory_and_hosts(launcher, start):
    arguments = ["two words", "it's", '"$HOME" `id` \\ ;*', "", "-n", "new\nline", "é\udcff"]
    program = launcher.write("""
        import aiompi
        from aiompi.comm.base import current_rank
        comm = aiompi.COMM_WORLD
        lines = [open(f"/proc/{pid}/cmdline").read() for pid in (os.getpid(), os.getppid())]
        assert "hush" not in "".join(lines) and sys._xoptions == {"mark": True}
        seen = [sys.argv[1:], os.getcwd(), *map(os.getenv, ("KEPT", "GIVEN", "DROPPED"))]
        assert await comm.allgather(seen) == [seen] * size
        hosts = await comm.gather((os.environ["HOST"], os.getppid()))
        if rank == 0:
            print(ascii(seen), [host for host, _ in hosts], len(set(hosts)), sep="\\n")
            print(list(current_rank().world.rank_map.hosts()))
    """)
    flags = ["-x", "KEPT", "-x", "GIVEN=a=b c"]
    env = {"KEPT": "hush '$x'", "DROPPED": "1"}
    job = start("a:2,b,a", *flags, program, *arguments, env=env, python=["-Xmark"]).finish()
    seen = [arguments, str(launcher.directory), "hush '$x'", "a=b c", None]
    assert (job.returncode, job.err) == (0, "")
    assert job.out.splitlines() == [ascii(seen), "['a', 'a', 'b', 'a']", "2", "[0, 0, 1, 0]"]


def test_this_host_needs_no_login_and_each_host_numbers_its_ranks(launcher, start):
    source = "print(rank, os.environ['MPI_LOCALRANKID'])"
    job = start("127.0.0.1,a:2,127.0.0.1", source=source, env={"MPI_LOCALRANKID": "7"}).finish()
    assert job.lines == ["0 0", "1 0", "2 1", "3 1"], job.err
    assert (launcher.directory / "logins").read_text() == "launcher a\n"


def test_input_and_output_pass_byte_for_byte(start):
    data = os.urandom(3_000_000)
    source = """
        data = sys.stdin.buffer.read()
        with open(1, "wb", closefd=False) as output:
            output.write(data)
        print(rank, len(data), file=sys.stderr)
    """
    job = start("a,localhost", source=source).finish(data)
    assert (job.returncode, job.raw == data) == (0, True)
    assert sorted(job.err.splitlines()) == ["0 3000000", "1 0"]


def test_a_failure_comes_after_the_ranks_output_and_ends_every_host(start):
    source = """
        import subprocess
        subprocess.Popen(["sleep", "600"])
        if rank == 1:
            print("last words", file=sys.stderr)
            sys.exit(7)
        forever()
    """
    job = start("a,b", "--tag-output", source=source).finish()
    assert job.returncode == 7
    assert job.err == "[1] last words\naiompi: rank 1 exited with status 7\n"


def test_a_crash_shows_its_stack_and_abort_its_status(start):
    source = """
        def crash():
            os.kill(os.getpid(), signal.SIGSEGV)
        if rank == 0:
            crash()
        sys.stdin.close()
        while not os.path.exists("go"):
            time.sleep(0.01)
        bootstrap.current().abort(9)
    """
    job = start("a,b", "--on-failure", "continue", source=source)
    assert "rank 0 was killed by SIGSEGV" in job.read_until("in crash", fd=job.stderr.fileno())
    Path(os.readlink(f"/proc/{job.pid}/cwd"), "go").touch()
    assert (job.finish().returncode, "rank 1 called Abort(9)" in job.err) == (9, True)


def test_signals_reach_every_host_past_a_reader_that_takes_nothing(start):
    source = """
        try:
            print("ready", os.getpid(), file=sys.stderr)
            while True:
                print("x" * 10000) if rank else time.sleep(0.05)
        finally:
            print("cleaned", rank, file=sys.stderr)
    """
    job = start("a,b", source=source)
    errors = job.stderr.fileno()
    pids = [int(job.read_until("\n", fd=errors).split()[1]) for _ in range(2)]
    job.send_signal(signal.SIGTSTP)
    os.waitid(os.P_PID, job.pid, os.WSTOPPED)
    for _ in range(LIMIT * 100):
        if {state_of(pid) for pid in pids} == {"T"}:
            break
        select.select([], [], [], 0.01)
    assert {state_of(pid) for pid in pids} == {"T"}
    job.send_signal(signal.SIGCONT)
    os.killpg(job.pid, signal.SIGINT)
    job.read_until("cleaned", count=2, fd=errors)
    assert job.wait(LIMIT) == 130


def test_the_stall_report_covers_other_hosts(start):
    source = """
        import aiompi
        print("ready")
        await aiompi.COMM_WORLD.recv(source=1, tag=5) if rank == 0 else forever()
    """
    job = start("a,b", source=source)
    job.read_until("ready", count=2)
    job.send_signal(signal.SIGQUIT)
    assert job.finish().returncode == 131
    assert "tag=5" in job.err
    assert "rank 1: blocking its event loop" in job.err
    assert "in forever" in job.err


@pytest.mark.parametrize("victim", ["launcher", "agent"])
def test_no_rank_outlives_a_killed_launcher_or_agent(launcher, start, victim):
    job = start("a,b", source="rank and print(os.getppid()); forever()")
    agent = int(job.read_until("\n"))
    os.kill(agent if victim == "agent" else job.pid, signal.SIGKILL)
    job.finish()
    assert not launcher.survivors()
    if victim == "agent":
        assert job.returncode == 1
        assert job.err.splitlines() == [
            "aiompi: lost host b: remote shell was killed by SIGKILL",
            "aiompi: rank 1 was lost with host b",
        ]


@pytest.mark.parametrize(
    ("host", "said"),
    [
        ("down", "exited with status 255\n    ssh: connect to host down port 22: No route"),
        ("bare", f"Every host needs {sys.executable}"),
        ("old", "it has aiompi 0.0.1, and this host has "),
    ],
)
def test_a_host_that_cannot_start_gives_one_error_and_no_rank_runs(start, host, said):
    job = start(f"a,{host},mute", source="print('ran')").finish()
    assert (job.returncode, job.out, job.err.count("aiompi: ")) == (1, "", 1)
    assert job.err.startswith(f"aiompi: can't start on host {host}: ")
    assert said in job.err


def logins(launcher):
    return sorted((launcher.directory / "logins").read_text().splitlines())


def test_a_tree_of_relays_carries_input_cards_and_notices(launcher, start):
    source = """
        import aiompi
        comm = aiompi.COMM_WORLD
        assert await comm.allreduce(rank) == 15
        if rank == 4:
            print(os.environ["HOST"], sys.stdin.read())
        if rank == 0:
            for source in range(1, size):
                try:
                    await comm.recv(source=source)
                except aiompi.PeerLeftError:
                    print("left", source)
    """
    hosts = "a,b,localhost,c,d,private"
    job = start(hosts, "--fanout", 2, "--stdin", 4, source=source).finish(b"typed")
    assert (job.returncode, job.err) == (0, "")
    assert job.lines == ["d typed", *(f"left {rank}" for rank in range(1, 6))]
    # Host c may not log in to the last host, so the launcher does.
    by_launcher = ["launcher a", "launcher c", "launcher private"]
    assert logins(launcher) == ["a b", "c d", "c private", *by_launcher]


def test_a_host_behind_a_relay_that_cannot_start_gives_one_error(start):
    job = start("a,b,down", "--fanout", 2, source="print('ran')").finish()
    assert (job.returncode, job.out, job.err.count("aiompi: ")) == (1, "", 1)
    assert job.err.startswith("aiompi: can't start on host down: remote shell exited with")


@pytest.mark.parametrize(
    ("victim", "lost"),
    [
        ("agent of c", ["lost host c: remote shell was killed", "rank 2 was lost"]),
        (
            "relay on b",
            [
                "lost host b: remote shell was killed",
                "rank 1 was lost",
                "lost host c: its relay on host b is lost",
                "rank 2 was lost",
            ],
        ),
    ],
)
def test_a_loss_in_the_tree_is_named_and_reported_to_the_other_ranks(start, victim, lost):
    source = """
        import asyncio, select
        link = bootstrap.current()
        asyncio.run(link.enter(b"", list))
        if rank == 2:
            with open(f"/proc/{os.getppid()}/stat") as stat:
                print(os.getppid(), stat.read().rpartition(")")[2].split()[1])
        while rank or (2, "died") not in link.poll():
            forever() if rank else select.select([link.fileno()], [], [])
        link.abort(5)
    """
    job = start("a,b,c", "--fanout", 2, "--on-failure", "continue", source=source)
    agent, relay = map(int, job.read_until("\n").split())
    os.kill(agent if victim == "agent of c" else relay, signal.SIGKILL)
    assert job.finish().returncode == 5
    assert [text for text in lost if text in job.err] == lost
    assert job.err.count("lost host") == len(lost) // 2


def test_a_silent_host_is_given_up(start):
    job = start("mute", source="", env={"AIOMPI_HOST_TIMEOUT": "1"}).finish()
    assert job.returncode == 1
    assert job.err == "aiompi: can't start on host mute: no answer in 1 s (AIOMPI_HOST_TIMEOUT)\n"


def test_a_missing_remote_shell_is_named(launcher):
    job = launcher.run("--hosts", "a", "--rsh", "no-such-shell -v", source="")
    assert job.returncode == 1
    assert job.err.startswith("aiompi: can't run 'no-such-shell' to reach host a: No such file")


def test_the_trace_the_counters_and_long_waits_cover_other_hosts(launcher, start):
    source = """
        import aiompi
        await aiompi.COMM_WORLD.Sendrecv(bytes(8), 1 - rank, recvbuf=bytearray(8))
        await aiompi.COMM_WORLD.recv(source=1 - rank)
    """
    job = start("a,b", "--trace", "t.json", "--stats", "--stall-after", 0.1, source=source)
    job.read_until("a cycle of 2 ranks", fd=job.stderr.fileno())
    job.terminate()
    assert ["bytes", "16"] in map(str.split, job.finish().err.splitlines())
    events = json.loads((launcher.directory / "t.json").read_text())
    assert {"name": "rank 1 on b"} in [event.get("args") for event in events]
    starts, ends = ({e["id"]: e["ts"] for e in events if e["ph"] == phase} for phase in "sf")
    assert len(ends) == 2
    assert all(0 < starts[arrow] < ends[arrow] < LIMIT * 1e6 for arrow in ends)


def refuse_pidfd():
    """Have the kernel answer this process and its children as Linux before 5.3 and gVisor do."""
    load, jump_if_equal, answer, allow, fail, pidfd_open = 0x20, 0x15, 6, 0x7FFF0000, 0x50000, 434
    program = [
        (load, 0, 0, 0),
        (jump_if_equal, 1, 0, pidfd_open),
        (answer, 0, 0, allow),
        (answer, 0, 0, fail | errno.ENOSYS),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    prctl = ctypes.CDLL(None).prctl
    no_new_privileges, set_seccomp, as_filter = 38, 22, 2
    assert prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    assert prctl(set_seccomp, ctypes.c_ulong(as_filter), header) == 0


def test_hosts_and_spawn_work_on_a_kernel_without_pidfd(start):
    source = """
        import aiompi
        from aiompi._util.syscalls import pidfd_open
        async def main(comm):
            if sys.argv[1:]:
                await (other := comm.Get_parent()).send("spawned", 0)
            else:
                other = await comm.Spawn(sys.executable, [__file__, "child"], 1)
                print(await other.recv(source=0))
            await other.Disconnect()
        aiompi.run(main)
        try:
            sys.argv[1:] or pidfd_open(os.getpid())
        except OSError as error:
            print(error.errno)
    """
    job = start("a", source=source, preexec_fn=refuse_pidfd).finish()
    assert (job.returncode, job.out, job.err) == (0, f"spawned\n{errno.ENOSYS}\n", "")
