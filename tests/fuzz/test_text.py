"""Damaged text that a user or a file gives ends in a result, or in that parser's own error."""

import io
import ipaddress

import numpy as np
import pytest

from aiompi.config import Settings
from aiompi.darray import npy
from aiompi.dynamic.ports import parse_port_name
from aiompi.errors import ArgumentValueError
from aiompi.launch import options
from aiompi.runtime.client_server import parse_addresses
from aiompi.transports import interfaces, rails

from .fuzzing import covers, damaged, fuzz, mistyped


def test_a_port_name_is_read_or_refused_without_showing_its_secret():
    secret = "0123456789abcdef" * 2

    def check(draw):
        name = mistyped(draw, f"aiompi://10.0.0.1,[fe80::1%eth0],host:7000/{secret}")
        try:
            hosts, port, _ = parse_port_name(name, "Connect")
        except ArgumentValueError as error:
            assert secret not in str(error)  # noqa: PT017
            return "refused"
        assert all(hosts)
        assert 0 <= port <= 0xFFFF
        return "read"

    assert covers(fuzz(2000, check), "read", "refused")


def test_the_addresses_of_a_service_are_read_as_they_are_written_or_refused():
    def check(draw):
        text = mistyped(draw, draw.choice(["aiompi://host:7000-7003", "[::1]:0", ":7000"]))
        try:
            first, *_ = parse_addresses(text)
        except ArgumentValueError:
            return "refused"
        assert parse_addresses(first) == [first]
        return "read"

    assert covers(fuzz(500, check), "read", "refused")


def test_the_settings_for_network_cards_pick_some_or_are_refused():
    own = [interfaces.Address("lo", ipaddress.ip_interface("127.0.0.1/8"))]

    def check(draw):
        texts = {"AIOMPI_INTERFACE": draw.choice(["l*", "127.0.0.0/8,ib[01]"]), "AIOMPI_RAILS": "2"}
        name = draw.choice(list(texts))
        texts[name] = mistyped(draw, texts[name])
        try:
            wanted = Settings.from_environment(texts).interface or ("lo",)
            nics = rails.ip_nics(wanted, interfaces.choose(wanted, own))
        except (ArgumentValueError, OSError) as error:
            assert name in str(error)  # noqa: PT017
            return "refused"
        assert [nic.address for nic in nics] == ["127.0.0.1"]
        return "picked"

    assert covers(fuzz(300, check), "picked", "refused")


COMMAND_LINES = [
    "-n 2 --bind-to core:2 --map-by ppr:2:socket:PE=1 --output tag,dir=out:copy -m json",
    "-n 1 -env A 1 -wdir . -m json : -np 2 -x B=2 python -u -c pass",
    "--host a:2,b:1 -ppn 1 --timeout 1.5 --stdin 0 --on-failure continue -m json",
    "-n 3 --transport shm,tcp --outfile-pattern out.%r --tag-output -genv A 1 -m json",
]


def test_a_command_line_is_read_or_refused():
    """Nothing is started."""

    def check(draw):
        words = draw.choice(COMMAND_LINES).split()
        place = draw.randrange(len(words))
        typed = mistyped(draw, words[place]).replace("\0", "")  # no argument can hold that
        words[place : place + 1] = draw.choice([[], [typed], [typed], [words[place], typed]])
        try:
            assert options.parse(words, {}).ranks > 0
        except ArgumentValueError:
            return "refused"
        return "read"

    for line in COMMAND_LINES:
        options.parse(line.split(), {})
    assert covers(fuzz(1500, check), "read", "refused")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::SyntaxWarning")
def test_the_header_of_an_npy_file_is_read_as_numpy_reads_it_or_refused():
    dtype = np.dtype([("a", "<i2"), ("b", ">f8", (2,)), ("c", [("d", "U3")])])
    headers = [npy.encode_header(each, (7, 11))[10:].rstrip() for each in (dtype, dtype["a"])]

    def check(draw):
        text = draw.choice(headers)
        if draw.random() < 0.3:
            text = damaged(draw, text)
        else:
            text = mistyped(draw, text.decode()).encode(errors="surrogateescape")
        try:
            header = npy.parse_header(text, "latin1")
        except ValueError:
            return "refused"
        file = io.BytesIO(len(text).to_bytes(4, "little") + text)
        theirs = np.lib.format.read_array_header_2_0(file, max_header_size=len(text))
        assert (header.shape, header.fortran_order, header.dtype) == theirs
        return "read"

    assert covers(fuzz(500, check), "read", "refused")
