"""Jobs across two network namespaces: through a real sshd, and with no launcher."""

import sys

import pytest

from ..transports.fabrics import LIBRARY
from .conftest import lack
from .programs import SURVEY


@pytest.fixture
def start_pair(launcher, network):
    """Starts rank 0 on ``a`` and rank 1 on ``b``, with nothing but variables."""

    def start(source, **settings):
        program = launcher.write(source)
        place = {"SIZE": 2, "RENDEZVOUS": "a:29400", "SECRET": "known to both of them"} | settings
        env = {f"AIOMPI_{name}": str(value) for name, value in place.items()}
        return [
            launcher.start_command(
                *network.on(host), sys.executable, "-u", program, env=env | {"AIOMPI_RANK": rank}
            )
            for rank, host in zip("01", "ab", strict=True)
        ]

    return start


def test_neighbours_share_memory_and_the_others_connect_unconfigured(launcher, network, ssh):
    (launcher.directory / "hosts").write_text("a slots=2\nb:2\n")
    source = SURVEY + "    rank == 3 and print(os.uname().nodename, sys.argv[1:], file=sys.stderr)"
    arguments = ["two words", "it's $HOME", '"']
    flags = ["--hostfile", "hosts", *ssh, launcher.write(source), *arguments]
    job = launcher.run(*flags, within=network.on("a"))
    assert (job.returncode, job.err) == (0, f"b {arguments}\n")
    assert job.out == "0 0 2 2 self shm tcp tcp\n"


def test_ipv6_alone_is_enough(launcher, network, ssh):
    network.cut("eth0")
    job = launcher.run("--hosts", "[fd77::2]:1,a", *ssh, source=SURVEY, within=network.on("a"))
    assert (job.returncode, job.out) == (0, "0 1 self tcp\n"), job.err


def test_libfabric_crosses_hosts(launcher, network, ssh):
    if not LIBRARY.exists():
        lack("libfabric")
    flags = ["--hosts", "a:2,b", *ssh, "--transport", "shm,ofi", "-x", "AIOMPI_INTERFACE=eth0"]
    job = launcher.run(*flags, source=SURVEY, within=network.on("a"))
    assert (job.returncode, job.out) == (0, "0 0 2 self shm ofi\n"), job.err


def test_a_host_without_sshd_gives_one_error(launcher, network, ssh):
    job = launcher.run("--hosts", "b,10.77.0.1", *ssh, source="print(1)", within=network.on("a"))
    assert (job.returncode, job.out) == (1, "")
    assert job.err.splitlines() == [
        "aiompi: can't start on host 10.77.0.1: ssh exited with status 255",
        "    ssh: connect to host 10.77.0.1 port 22: Connection refused",
    ]


def test_a_cut_link_ends_the_job_on_both_sides(launcher, network, ssh):
    flags = ["--hosts", "a,b", *ssh, "-x", "AIOMPI_HOST_TIMEOUT=4"]
    job = launcher.start(*flags, source="print('ready'); forever()", within=network.on("a"))
    job.read_until("ready", count=2)
    network.cut("eth0")
    assert job.finish().returncode == 1
    assert job.err.splitlines() == [
        "aiompi: lost host b: no answer for 4 s (AIOMPI_HOST_TIMEOUT)",
        "aiompi: rank 1 was lost with host b",
    ]


def test_a_peer_that_does_not_read_is_waited_for_until_the_link_is_cut(network, start_pair):
    source = """
        import aiompi, asyncio
        async def main(comm):
            await comm.barrier()
            if rank == 1:
                sys.stdin.read()
                return
            sends = asyncio.gather(*(comm.send(bytes(60_000), 1) for _ in range(300)))
            done, _ = await asyncio.wait([sends], timeout=6)  # longer than for a wrong MTU
            print("ended" if done else "waiting")
            await sends
        aiompi.run(main)
    """
    sender, receiver = start_pair(source, INTERFACE="eth1", HOST_TIMEOUT=2, PROGRESS=0)
    assert sender.read_until("\n") == "waiting\n"
    network.cut("eth1")
    sender.read_until("its host fd77::2 stopped answering", fd=sender.stderr.fileno())
    receiver.finish()
    assert sender.finish().returncode == 1


def test_a_peer_that_no_address_reaches_is_an_error_that_lists_them(network, start_pair):
    source = """
        import aiompi
        async def main(comm):
            await (comm.ssend(None, 1) if rank == 0 else comm.recv(source=0))
        aiompi.run(main)
    """
    network.ip("b", "address add fd88::2/64 dev dead0 nodad")
    jobs = start_pair(source, INTERFACE="dead0,docker0", HOST_TIMEOUT=1)
    assert [job.finish().returncode for job in jobs] == [1, 1]
    last_line = jobs[0].err.splitlines()[-1]
    assert "can't connect over tcp; tried " in last_line
    assert "10.88.0.2:" in last_line
    assert "[fd88::2]:" in last_line
    assert "172.17.0.1" not in last_line


def test_jobs_that_were_started_apart_join_unless_the_link_is_cut(launcher, network):
    program = launcher.write("""
        import aiompi
        async def main(comm):
            if sys.argv[1:]:
                inter = await comm.Connect(sys.argv[1])
            else:
                print(port := aiompi.Open_port())
                inter = await comm.Accept(port)
            print(await inter.sendrecv(os.uname().nodename, 0, source=0), inter.transport(0))
            await inter.Disconnect()
        aiompi.run(main)
    """)

    def start(host, *arguments, timeout=30):
        env = {"AIOMPI_INTERFACE": "all", "AIOMPI_HOST_TIMEOUT": str(timeout)}
        command = [*network.on(host), sys.executable, "-u", program, *arguments]
        return launcher.start_command(*command, env=env)

    server = start("b")
    port = server.read_until("\n")
    client = start("a", port).finish()
    assert (client.out, client.err) == ("b tcp\n", "")
    assert server.finish().out == "a tcp\n"

    network.cut("eth0")
    network.cut("eth1")
    last_line = start("a", port, timeout=1).finish().err.splitlines()[-1]
    _, tried = last_line.split("it can't be reached; tried ")
    assert all(address in tried for address in ("10.88.0.2:", "10.77.0.2:", "[fd77::2]:"))
    assert "172.17.0.1" not in tried


def test_a_host_files_port_wins_over_that_of_the_remote_shell(launcher, network, ssh):
    (launcher.directory / "hosts").write_text("a slots=0\nb port=22\n")
    flags = ["--hostfile", "hosts", "--rsh", f"{ssh[1]} -p 2222"]
    job = launcher.run(*flags, source="print(os.uname().nodename)", within=network.on("a"))
    assert (job.returncode, job.out) == (0, "b\n"), job.err


def unplug(network):
    """Leave ``a`` without a carrier on any link but Docker's."""
    network.cut("eth0")
    network.cut("eth1")
    network.ip(
        "a", "link set dead-end down", *(f"link show {x}" for x in ("eth0", "eth1", "dead0"))
    )


def test_a_rank_waits_for_a_carrier_before_it_offers_addresses(network, start_pair):
    source = """
        import aiompi, asyncio
        from aiompi.transports import interfaces
        def choose(*arguments, real=interfaces.choose):
            chosen = real(*arguments)
            print("chosen")
            return chosen
        async def sleep(delay, real=asyncio.sleep):
            delay and print("waiting")
            await real(delay)
        interfaces.choose, asyncio.sleep = choose, sleep
        async def main(comm):
            print(await comm.allgather(rank), file=sys.stderr)
        aiompi.run(main)
    """
    unplug(network)
    jobs = start_pair(source, HOST_TIMEOUT=20)
    assert jobs[0].read_until("\n") == "waiting\n"
    network.ip("b", "link set eth0 up")
    assert [(job.finish().returncode, job.err) for job in jobs] == [(0, "[0, 1]\n")] * 2


def test_a_link_that_gets_no_carrier_is_named(network, start_pair):
    unplug(network)
    jobs = start_pair("import aiompi; aiompi.run(print)", INTERFACE="eth*", HOST_TIMEOUT=1)
    assert [job.finish().returncode for job in jobs] == [1, 1]
    assert "a has no link to other hosts after 1 s" in jobs[0].err
    assert "eth0 has no carrier, eth1 has no carrier" in jobs[0].err
    assert "eth0 is down, eth1 is down" in jobs[1].err


def test_a_link_whose_carrier_comes_after_the_others_is_offered_too(launcher, network):
    network.cut("eth0")
    network.ip("a", "link show eth0")
    program = launcher.write("""
        import aiompi
        from aiompi.comm.base import current_rank
        async def main(comm):
            (tcp,) = (each for each in current_rank().engine.transports if each.name == "tcp")
            print(tcp.get_business_card()["others"][-1])
        aiompi.run(main)
    """)
    env = {"AIOMPI_INTERFACE": "all", "AIOMPI_TRANSPORTS": "tcp"}
    job = launcher.start_command(*network.on("a"), sys.executable, program, env=env).finish()
    assert (job.out, job.err) == ("10.77.0.1\n", "")


def test_ranks_poll_only_briefly_under_a_cpu_quota(launcher, network):
    """The cgroups are files on a private mount, so nothing is really limited."""
    limit = """
        awk '$3 ~ /^cgroup/ {print $2}' /proc/mounts | while read -r folder; do
            mount -t tmpfs tmpfs "$folder" && echo 50000 100000 > "$folder/cpu.max"
        done; exec "$@"
    """
    source = """
        import aiompi
        from aiompi.comm.base import current_rank
        async def main(comm):
            print(current_rank().settings.spin)
        aiompi.run(main)
    """
    within = ["unshare", "--mount", "sh", "-c", limit, "sh"]
    assert launcher.run(source=source, within=within).out == "2.5e-05\n"
    job = launcher.run(source=source, within=within, env={"AIOMPI_SPIN": "0.001"})
    assert job.out == "0.001\n"


SPAWNING = """
    import aiompi as MPI
    comm, parent = MPI.COMM_WORLD, MPI.Comm.Get_parent()
    inter = parent
    if not parent:
        hints = [{"host": "b", "env": "COLOUR=red"}, {"hostfile": "hosts"}]
        infos = [MPI.Info.Create(each) for each in hints]
        inter = await comm.Spawn_multiple([__file__] * 2, None, [1, 2], infos)
    everyone = await inter.Merge(bool(parent))
    facts = os.uname().nodename, comm.Get_attr(MPI.APPNUM), os.getenv("COLOUR", "-")
    seen = await everyone.alltoall(["{}{}{}".format(*facts)] * everyone.size)
    if parent and rank == 0:
        print(*seen)
    await everyone.Disconnect()
    await inter.Disconnect()
"""


def test_a_job_of_one_host_spawns_ranks_on_another_unconfigured(launcher, network, ssh):
    (launcher.directory / "hosts").write_text("a\nb\n")
    job = launcher.run("-n", 2, *ssh, source=SPAWNING, within=network.on("a"))
    assert (job.returncode, job.err, job.out) == (0, "", "a0- a0- b0red a1- b1-\n")
