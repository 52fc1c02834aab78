"""The bootstrap without our launcher: alone, and under a PMI-1 server as strict as any real one."""

import os
import socket
import subprocess
import sys
import textwrap

import pytest

from aiompi.bootstrap import SingletonBootstrap
from aiompi.bootstrap.environment import find_job
from aiompi.bootstrap.pmi import decode_pmi, parse_mapping
from aiompi.errors import ArgumentValueError

PRELUDE = """\
import asyncio, os, subprocess, sys
from aiompi import bootstrap
"""


def run_managed(source, *, rank=0, size=1, value_limit=1024, mapping=None, local_size=None):
    """Run ``source`` as a rank; give its status, its output and the requests that it made."""
    ours, theirs = socket.socketpair()
    place = {"PMI_FD": str(theirs.fileno()), "PMI_RANK": str(rank), "PMI_SIZE": str(size)}
    place["MPI_LOCALNRANKS"] = str(local_size or size)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-c", PRELUDE + textwrap.dedent(source)],
            env=os.environ | place,
            pass_fds=[theirs.fileno()],
            stdout=subprocess.PIPE,
            text=True,
        )
    with process:
        try:
            with ours:
                ours.settimeout(30)
                requests = serve(ours, value_limit, mapping)
            output, _ = process.communicate(timeout=30)
        finally:
            process.kill()
    return process.returncode, output, requests


def serve(connection, value_limit, mapping):
    """As Hydra and Slurm do: one read is one request, and puts show only after a barrier."""
    requests, staged, store = [], {}, {"PMI_process_mapping": mapping} if mapping else {}
    while line := connection.recv(1024):
        assert line.index(b"\n") == len(line) - 1
        requests.append(request := decode_pmi(line))
        match request:
            case {"cmd": "init"}:
                assert line == b"cmd=init pmi_version=1 pmi_subversion=1\n"
                reply = "response_to_init pmi_version=1 pmi_subversion=2 rc=0"
            case {"cmd": "get_maxes"}:
                reply = f"maxes kvsname_max=256 keylen_max=64 vallen_max={value_limit}"
            case {"cmd": "get_my_kvsname"}:
                reply = "my_kvsname kvsname=kvs_1"
            case {"cmd": "put", "kvsname": "kvs_1", "key": key, "value": value}:
                assert key not in store | staged
                assert len(key) < 64
                assert 0 < len(value) < value_limit
                staged[key], reply = value, "put_result rc=0 msg=success"
            case {"cmd": "barrier_in"}:
                store, reply = store | staged, "barrier_out"
            case {"cmd": "get", "key": key} if key in store:
                reply = f"get_result rc=0 msg=success value={store[key]}"
            case {"cmd": "get"}:
                reply = "get_result rc=-1 msg=key_not_found value=unknown"
            case {"cmd": "finalize"}:
                reply = "finalize_ack"
            case _:
                break
        connection.sendall(f"cmd={reply}\n".encode())
    return requests


async def test_a_singleton_has_a_fresh_secret_for_each_session():
    link, secrets = SingletonBootstrap(), set()
    for card in (b"first", b"second"):
        await link.enter(card, list)
        assert (link.card(0), link.poll(), link.fileno()) == (card, [], None)
        secrets.add(link.secret())
        link.leave(clean=True)
    assert [len(secret) for secret in secrets] == [32, 32]
    assert link.job != SingletonBootstrap().job


def test_without_a_launcher_a_process_is_a_job_of_one_and_abort_is_its_exit():
    source = "print(bootstrap.identity(), bootstrap.current().size); bootstrap.current().abort(9)"
    done = subprocess.run([sys.executable, "-c", PRELUDE + source], capture_output=True, timeout=30)
    assert (done.returncode, done.stdout) == (9, b"(0, 1) 1\n")


def test_identity_says_nothing_to_the_launcher_and_changes_nothing():
    source = "print(bootstrap.identity(), 'PMI_FD' in os.environ)"
    assert run_managed(source, rank=2, size=5) == (0, "(2, 5) True\n", [])


def test_no_child_takes_its_parents_place():
    source = """
        def children():
            code = "from aiompi import bootstrap; print(bootstrap.current().size)"
            child = subprocess.run([sys.executable, "-c", code], stderr=subprocess.PIPE)
            if b"PMI_SIZE=5 shows" in child.stderr:
                print("refused", flush=True)
            if os.fork() == 0:
                print(bootstrap.current().size, flush=True)
                sys.exit()
            os.wait()
        children()
        assert bootstrap.current() is bootstrap.current()
        children()
        print(bootstrap.identity(), "PMI_FD" in os.environ)
    """
    _, output, requests = run_managed(source, rank=2, size=5)
    # Before the claim, a subprocess looks just like a rank behind a wrapper that closed PMI_FD.
    assert output == "refused\n1\n1\n1\n(2, 5) False\n"
    commands = [request["cmd"] for request in requests]
    assert commands == ["init", "get_maxes", "get_my_kvsname", "finalize"]


@pytest.mark.parametrize("value_limit", [64, 1024])
def test_values_of_any_length_fit_the_servers_limits(value_limit):
    source = """
        from aiompi.bootstrap.pmi import PmiClient
        pmi = PmiClient(int(os.environ["PMI_FD"]))
        values = {f"key{n}": os.urandom(n) for n in (0, 1, 31, 255, 256, 257, 5000)}
        for key, value in values.items():
            pmi.put(key, value)
        pmi.call("barrier_in")
        assert {key: pmi.get(key) for key in values} == values
    """
    assert run_managed(source, value_limit=value_limit)[0] == 0


def test_joining_fetches_no_card_and_a_missing_one_is_an_error():
    source = """
        link = bootstrap.current()
        asyncio.run(link.enter(b"card", list))
        try:
            link.card(7)
        except Exception as error:
            print(type(error).__name__, error)
    """
    _, output, requests = run_managed(source, size=100_000)
    assert output.startswith("MPIError the launcher refused the PMI get of aiompi-1-card-7")
    assert len(requests) == 9


def test_a_cancelled_enter_leaves_the_stream_in_step():
    source = """
        async def main(link):
            receive = link._pmi._receive  # the barrier's reply must not be seen before the cancel
            link._pmi._receive = lambda *flags: not flags and receive()
            attempt = asyncio.create_task(link.enter(b"stale", list))
            await asyncio.sleep(0)
            del link._pmi._receive
            attempt.cancel()
            await asyncio.wait([attempt])
            await link.enter(b"fresh", list)
            print(attempt.cancelled(), len(link.secret()))
        asyncio.run(main(bootstrap.current()))
    """
    assert run_managed(source)[:2] == (0, "True 32\n")


@pytest.mark.parametrize(("end", "status"), [("link.abort(7)", 7), ("raise KeyError", 1)])
def test_a_failure_asks_the_manager_to_end_the_job(end, status):
    returncode, _, requests = run_managed(f"link = bootstrap.current(); {end}")
    assert (returncode, requests[-1]) == (status, {"cmd": "abort", "exitcode": str(status)})


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ({"PMI_SIZE": "2"}, "PMI_RANK=None"),
        ({"PMI_RANK": "0", "PMI_SIZE": "two"}, "PMI_SIZE='two'"),
        ({"PMI_RANK": "2", "PMI_SIZE": "2"}, "PMI_RANK=2: expected less than PMI_SIZE=2"),
    ],
)
def test_a_bad_place_names_its_variable(place, message):
    ours, theirs = socket.socketpair()
    with ours, theirs, pytest.raises(ArgumentValueError, match=message):
        find_job({"PMI_FD": str(theirs.fileno()), **place})


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("(vector,(0,1,1))", [0, 0, 0, 0, 0, 0]),
        ("(vector,(0,2,3))", [0, 0, 0, 1, 1, 1]),
        ("(vector,(0,2,1))", [0, 1, 0, 1, 0, 1]),
        ("(vector,(0,1,1),(1,2,2))", [0, 1, 1, 2, 2, 0]),
        ("(vector,2,[(0,2,1)]x2,3)", [2, 0, 1, 0, 1, 3]),
        ("(vector,[[0]x2,1]x999999999999)", [0, 0, 1, 0, 0, 1]),
        ("(vector,(0,999999999999,4))", [0, 0, 0, 0, 1, 1]),
        *[(text, None) for text in ("", "(vector)", "(vector,(0,1,0))", "(vector,(0,1))")],
        *[(text, None) for text in ("(vector,[0)", "(vector,0])", "(matrix,0)")],
    ],
)
def test_a_process_mapping_places_every_rank_or_none(text, hosts):
    assert parse_mapping(text, 6) == hosts


@pytest.mark.parametrize(
    ("mapping", "local_size", "hosts"),
    [("(vector,(0,2,1))", 2, [0, 1, 0]), (None, 3, [0, 0, 0]), (None, 2, [0, 1, 2])],
)
def test_hosts_are_asked_for_once_and_only_when_needed(mapping, local_size, hosts):
    source = """
        import aiompi
        from aiompi.comm.base import current_rank
        async def main(comm):
            print(list(current_rank().world.rank_map.hosts()))
        aiompi.run(lambda comm: asyncio.sleep(0))
        aiompi.run(main)
    """
    status, output, requests = run_managed(source, size=3, mapping=mapping, local_size=local_size)
    assert (status, output) == (0, f"{hosts}\n")
    keys = [request.get("key") for request in requests]
    assert keys.index("PMI_process_mapping") == len(keys) - 2
