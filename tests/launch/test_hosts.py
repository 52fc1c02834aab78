"""Host lists and host files, as people write them."""

import pytest

from aiompi.bootstrap.placement import parse_mapping
from aiompi.errors import ArgumentValueError
from aiompi.launch.hosts import process_mapping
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


def test_max_slots_is_never_exceeded(hostfile):
    assert placed(*hostfile("a slots=1 max_slots=2\nb user=me\n"), "-n", 6) == (
        "a me@b a me@b me@b me@b"
    )
    with pytest.raises(ArgumentValueError, match="-n 3: max_slots allows only 2"):
        placed(*hostfile("a slots=1 max_slots=2\n"), "-n", 3)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("b slots=two", "number of slots, 1 or more, not 'two'"),
        ("b:0", "not '0'"),
        ("b:", "not ''"),
        ("b 4", "expected slots=N, .* not '4'"),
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
