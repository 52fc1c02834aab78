"""Host lists and host files, as people write them."""

import os

import pytest

from aiompi.bootstrap.pmi import parse_mapping
from aiompi.errors import ArgumentValueError
from aiompi.launch.hosts import login_command, process_mapping
from aiompi.launch.options import parse


def placed(*flags):
    options = parse([*map(str, flags), __file__], {})
    assert options.ranks == len(options.hosts)
    return " ".join(options.hosts)


@pytest.fixture
def hostfile(tmp_path):
    def write(content):
        (tmp_path / "hosts").write_bytes(content.encode() if isinstance(content, str) else content)
        return "--hostfile", tmp_path / "hosts"

    return write


@pytest.mark.parametrize(
    ("flags", "hosts"),
    [
        (["--hosts", "a:2,b:1"], "a a b"),
        (["--hosts", "a, b,"], "a b"),
        (["--hosts", "a", "--hosts", "b:2"], "a b b"),
        (["--hosts", "a,b,a"], "a b a"),
        (["--hosts", "a:2,b:2", "-n", 3], "a a b"),
        (["--hosts", "a:2,b", "-n", 5], "a a b a a"),
        (["--hosts", "me@a.example:2,10.0.0.1:1"], "me@a.example me@a.example 10.0.0.1"),
        (["--hosts", "[fd00::1]:2,fd00::2,::1"], "fd00::1 fd00::1 fd00::2 ::1"),
        (["--hosts", "n[1,3-4]:2,m1,^n3"], "n1 n1 n4 n4 m1"),
        (["--hosts", "n1 2 n2 1"], "n1 n1 n2"),
    ],
)
def test_ranks_fill_the_slots_in_order_and_then_again(flags, hosts):
    assert placed(*flags) == hosts


@pytest.mark.parametrize(
    "content",
    [
        "a slots=2\nb slots=1\n",
        "a:2\nb",
        "a\na\nb\n",
        "\ufeffa slots=2\r\nb\r\n",
        "a:2\rb\r",
        "# the rack\n\n  a\tslots = 2  # fast\n\n\u00a0b\n#c\n",
        "a max_slots=2\nb slots=1 max-slots=4\n",
        "a:2 binding=user:0,1 ifhn=a-ib\nb:1\n",
        "a cpu=2\nb\n",
        "# caf\xe9\na:2\nb\n".encode("latin-1"),
    ],
)
def test_a_host_file_reads_the_same_however_it_was_typed(hostfile, content):
    assert placed(*hostfile(content)) == "a a b"


@pytest.mark.parametrize(
    ("content", "hosts"),
    [
        # Open MPI
        ("head slots=0\nn1 slots=2\n", "n1 n1"),
        ("head max_slots=0\nn1 cpu-max=2 user-name=me sockets=2 cores=1\n", "me@n1 me@n1"),
        ("n1 slots=2 port=2222\nn1 port=2223\n", "n1 port=2222 n1 port=2222 n1 port=2223"),
        ("^n2\nn1\nme@n2 slots=2\nN2.example port=22\nn20\n", "n1 n20"),
        ("n1\nn2\nn2.a\nn2.b\n^n2.a\n", "n1 n2.b"),
        ("10.0.0.[1-3]\n^10.0.0.2\n", "10.0.0.1 10.0.0.3"),
        (f"{os.uname().nodename}\nn1\n^localhost\n", "n1"),
        # LSF, Grid Engine and Torque
        ("n1 3\nn2\t1\n", "n1 n1 n1 n2"),
        ("n1 2 all.q@n1 UNDEFINED\nn2.a 1 all.q@n2.a <NULL>\n", "n1 n1 n2.a"),
        ("n1 2 gpu@n1.a 0,0:0,1\nn2 1 n2.q UNDEFINED\n", "n1 n1 n2"),
        ("n1 np=2 gpus=4\n", "n1 n1"),
        # MVAPICH
        ("n1:2:mlx5_0\nn2:mlx5_1\nn3:1:mlx5_0:2\nn4:mlx5_0:2\n", "n1 n1 n2 n3 n4"),
        ("c1:2:mlx5_0\nc1::2:3\n", "c1 c1 c1::2:3"),
        # Slurm
        ("n[01-02] slots=2\n", "n01 n01 n02 n02"),
        ("n[9-10,012],gpu1\n", "n9 n10 n012 gpu1"),
        ("me@r[1-2]n[1-2].a\n^r2n[1-2]\n", "me@r1n1.a me@r1n2.a"),
    ],
)
def test_another_launchers_host_file_means_what_it_means_there(hostfile, content, hosts):
    assert placed(*hostfile(content)) == hosts


def test_a_host_without_slots_gets_no_rank_when_the_list_starts_over(hostfile):
    assert placed(*hostfile("head slots=0\na\n"), "-n", 3) == "a a a"


@pytest.mark.parametrize(
    ("rsh", "host", "command"),
    [
        ("ssh -p 22", "a", "ssh -p 22 a"),
        ("ssh -p 22", "me@a port=2222", "ssh -p 2222 -p 22 me@a"),
        ("sshpass -p word /bin/ssh", "a port=1", "sshpass -p word /bin/ssh -p 1 a"),
        ("wrapper -q", "a port=1", "wrapper -q -p 1 a"),
    ],
)
def test_a_hosts_own_port_is_the_one_that_ssh_heeds(rsh, host, command):
    assert login_command(rsh.split(), host) == command.split()


def test_max_slots_is_never_exceeded(hostfile):
    assert placed(*hostfile("a slots=1 max_slots=2\nb user=me\n"), "-n", 6) == (
        "a me@b a me@b me@b me@b"
    )
    with pytest.raises(ArgumentValueError, match="-n 3: max_slots allows only 2"):
        placed(*hostfile("a slots=1 max_slots=2\n"), "-n", 3)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("b slots=two", "number of slots, not 'two'"),
        ("b:two", "not 'two'"),
        ("b:-1", "not '-1'"),
        ("b:", "not ''"),
        ("10.0.0.2 b", "expected N, slots=N, .* not 'b'"),
        ("b 4 c 4", "not 'c'"),
        ("b 4 me@c 4", "not 'me@c'"),
        ("b 0,1,2", "given twice"),
        ("b port=70000", "expected a port"),
        ("b port=1;id", "expected a port"),
        ("b user=-oProxyCommand", "not 'user=-oProxyCommand'"),
        ("b[4-1]", "runs backwards"),
        ("b[1-4", "expected host"),
        ("b[01:04]", "expected host"),
        ("b[1-9999][1-9999]", "more than 1048576 hosts"),
        ("[$(id)]", "expected host"),
        ("fe80::1%$(id)", "expected host"),
        ("b slot=4", "not 'slot=4'"),
        ("b:2 slots=2", "given twice"),
        ("b slots=4 max_slots=2", "more than max_slots"),
        ("-oProxyCommand=x", "expected host"),
        ("b;c", "expected host"),
        ("b\0", "not UTF-8"),
    ],
)
def test_a_bad_line_is_named_by_its_number(hostfile, line, problem):
    with pytest.raises(ArgumentValueError, match=f"hosts, line 4.*{problem}"):
        placed(*hostfile(f"# hosts\r\n\r\na\r\n{line}\r\n"))


def test_a_file_without_hosts_is_refused(hostfile):
    with pytest.raises(ArgumentValueError, match="names no host"):
        placed(*hostfile("# none yet\n"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--hosts", ","], "expected hosts"),
        (["--hosts", "a:x"], "--hosts 'a:x': expected a number of slots"),
        (["--hosts", "a:0,b,^b"], "leaves no slot"),
        (["--hosts", "a:999999999"], "starts at most"),
        (["--hostfile", "/no/such/file"], "can't read the host file .*No such file"),
        (["--hosts", "a", "--hostfile", "f"], "not both"),
        (["--rsh", "ssh '"], "quotes closed"),
        (["-x", "UNSET"], "-x UNSET: no such variable"),
        (["-x", "A B=1"], "expected NAME or NAME=value"),
    ],
)
def test_a_bad_flag_says_what_would_do(flags, message):
    with pytest.raises(ArgumentValueError, match=message):
        placed(*flags)


def test_the_ranks_read_the_placement_that_the_launcher_wrote():
    assert parse_mapping(process_mapping(tuple("aabcca")), 6) == [0, 0, 1, 2, 2, 0]
    assert process_mapping(tuple("aabbccdabc")) == "(vector,(0,3,2),(3,1,1),(0,3,1))"
