"""Every Python sample of the manual runs, and does what its page says.

A whole program runs as it stands. A fragment is claimed by a test here, which gives it the names
that it takes for granted and plays the other ranks.
"""

import asyncio
import contextlib
import io
import re
import subprocess
import sys
from collections.abc import Generator
from textwrap import indent
from types import SimpleNamespace

import numpy as np
import pytest

import aiompi as MPI
from aiompi.bench import rows
from aiompi.darray import DistArray
from aiompi.testing import kill, simulate

from ..test_examples import launch
from .pages import SAMPLES, find

CLAIMS = []
IMPORTS = {module.__name__: module for module in (asyncio, contextlib, MPI)}
PROGRAMS = [
    sample for sample in SAMPLES if re.search(r"^ *(print\()?MPI\.run\(", sample.source, re.M)
]


def claim(page, words):
    """A function that finds the sample, so that a page that has changed fails only its tests."""
    CLAIMS.append((page, words))
    return lambda: find(page, words)


def fragment(page, words):
    """Gives a test ``await sample(**names)``, which returns the globals, and ``.printed``."""
    found = claim(page, words)

    async def run(**names):
        printed = []
        names = {
            **IMPORTS,
            "Generator": Generator,
            "MPI": MPI,
            "np": np,
            "print": printed.append,
            **names,
        }
        await found().run(names)
        return SimpleNamespace(**names, printed=printed)

    return pytest.mark.parametrize("sample", [run], ids=[page])


def simulated(ranks, **options):
    return pytest.mark.ranks(ranks, simulate=True, **options)


def python(*arguments, cwd):
    command = [sys.executable, *arguments]
    job = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=60)
    assert (job.returncode, job.stderr) == (0, ""), job.stdout
    return job.stdout


def printed_by(source, ranks, directory):
    (directory / "job.py").write_text(source)
    job = launch(directory / "job.py", ranks)
    assert (job.returncode, job.stderr) == (0, "")
    return sorted(job.stdout.splitlines())


def test_every_sample_is_run():
    claimed = {find(page, words) for page, words in CLAIMS}
    assert not [str(sample) for sample in SAMPLES if sample not in {*claimed, *PROGRAMS}]


def test_the_programs_run_one_after_another_in_a_job(tmp_path):
    lines = ["import runpy"]
    for sample in PROGRAMS:
        (path := tmp_path / str(sample)).write_text(sample.source)
        lines.append(f"runpy.run_path({str(path)!r}, run_name='__main__')")
    promised = {"{'from': 1}", "hello", "hello from rank 1", "pi is about 3.14159265", "998001"}
    assert promised <= set(printed_by("\n".join(lines), 2, tmp_path))


TOP_LEVEL = claim("launching.md", "COMM_WORLD"), claim("porting.md", "from mpi4py")


def test_the_flat_scripts_run_under_the_launcher(tmp_path):
    script = "".join(found().source for found in TOP_LEVEL)
    assert printed_by(script, 2, tmp_path) == ["0 1", "1 1", *["100 [2. 2. 2.]"] * 2]


BLOCKING = claim("blocking.md", "comm.bcast("), claim("blocking.md", "comm.aio")


def test_the_blocking_scripts_run_under_the_launcher(tmp_path):
    script = "".join(found().source for found in BLOCKING)
    assert printed_by(script, 2, tmp_path) == ["1", "1", *["hello [2. 2. 2.]"] * 2]


@pytest.mark.parametrize(
    "found",
    [claim("testing.md", "run_ranks(main"), claim("simulator.md", "sleep(3600)")],
    ids=["run_ranks", "simulate"],
)
def test_a_script_prints_what_its_last_comment_says(found, tmp_path):
    (tmp_path / "script.py").write_text(found().source)
    assert python("script.py", cwd=tmp_path) == found().source.rpartition("# ")[2]


FILES = {
    "pi.py": ("", claim("tutorial.md", "# pi.py"), ""),
    "test_pi.py": ("", claim("tutorial.md", "# test_pi.py"), ""),
    "test_real.py": ("", claim("testing.md", "def test_sum"), ""),
    "test_simulated.py": (
        "import pytest, aiompi as MPI\n",
        claim("simulator.md", "def test_sum"),
        "",
    ),
    "test_fixture.py": (
        "import pytest, aiompi as MPI\nload_table = lambda: [7]\n",
        claim("testing.md", "module_comm"),
        "@pytest.mark.ranks(3)\nasync def test_table(table):\n    assert table == [7]\n",
    ),
}


def test_the_tests_pass_under_plain_pytest(tmp_path):
    for name, (before, found, after) in FILES.items():
        (tmp_path / name).write_text(before + found().source + after)
    assert "\n18 passed" in python("-m", "pytest", "-q", "-p", "no:asyncio", cwd=tmp_path)


@simulated(3)
@fragment("starting.md", "np.sin(part)")
async def test_a_rank_computes_while_it_reduces(comm, sample):
    assert (await sample(comm=comm, part=np.ones(1), total=np.zeros(1))).total == [3]


@pytest.mark.ranks(3, timeout=30)
@fragment("starting.md", "asyncio.to_thread(asyncio.run")
async def test_a_thread_reduces(comm, sample):
    assert (await sample(comm=comm, part=np.ones(1), total=np.zeros(1))).total == [3]


@simulated(2)
@fragment("point-to-point.md", "comm.messages")
async def test_a_stream_is_served(comm, sample):
    if comm.rank == 0:
        serving = asyncio.create_task(sample(comm=comm, JOB=1, REPLY=2, work=abs))
    else:
        assert await comm.sendrecv(-5, 0, sendtag=1, source=0, recvtag=2) == 5
    await comm.Barrier()
    if comm.rank == 0:
        assert serving.cancel()


@simulated(2)
@fragment("point-to-point.md", "Mprobe")
async def test_a_matched_probe_sizes_the_buffer(comm, sample):
    if comm.rank == 0:
        assert list((await sample(comm=comm)).values) == [0, 1, 2]
    else:
        await comm.Send(np.arange(3.0), 0)


@simulated(3)
@fragment("requests.md", "as_completed")
async def test_replies_come_as_completed(comm, sample):
    if comm.rank == 0:
        assert (await sample(comm=comm)).printed == [2, 1]
    else:
        await asyncio.sleep(comm.size - comm.rank)
        await comm.send(comm.rank, 0)


@simulated(3)
@fragment("requests.md", "Startall")
async def test_persistent_requests_fill_the_halo(comm, sample):
    left, right = (comm.rank - 1) % 3, (comm.rank + 1) % 3
    edge, ghost = np.array([comm.rank]), np.array([-1])
    await sample(comm=comm, left=left, right=right, edge=edge, ghost=ghost, steps=3)
    assert ghost == [left]


@simulated(2)
@fragment("requests.md", "Psend_init")
async def test_rows_are_sent_as_they_are_computed(comm, sample):
    async def compute(row):
        await asyncio.sleep(1)
        row[:] = 7

    ran = await sample(comm=comm, rows=np.zeros((4, 3)), compute=compute)
    assert (ran.rows == 7).all()
    assert ran.printed == [False] * comm.rank


@simulated(3)
@fragment("collectives.md", "Allreduce_init")
async def test_a_persistent_collective_reads_its_buffer_at_each_start(comm, sample):
    ran = await sample(comm=comm, mine=np.zeros(2), total=np.zeros(2), steps=3)
    assert ran.total.tolist() == [6, 6]


@simulated(3)
@fragment("requests.md", "request_from")
async def test_a_generator_becomes_a_request(comm, sample):
    ran = await sample(comm=comm, mine=np.array([float(comm.rank)]), total=np.zeros(1))
    assert await ran.request == [1]


@simulated(2)
@fragment("requests.md", "still waiting")
async def test_a_wait_times_out_and_goes_on(comm, sample):
    if comm.rank == 0:
        await asyncio.sleep(7)
        await comm.send(42, 1)
    else:
        ran = await sample(comm=comm)
        assert (ran.printed, ran.answer) == (["still waiting", "done"], 42)


@simulated(2)
@fragment("requests.md", "discard")
async def test_a_late_reply_is_dropped(comm, sample):
    if comm.rank == 0:
        await asyncio.sleep(2)
        await comm.send("late", 1, 9)
        await comm.send("next", 1, 9)
    else:
        await sample(comm=comm, server=0, call_id=9)
        assert await comm.recv() == "next"


@simulated(2)
@fragment("data.md", "grid[:, -2]")
async def test_columns_are_exchanged(comm, sample):
    grid, other = np.arange(12).reshape(3, 4) + comm.rank, 1 - comm.rank
    await sample(comm=comm, grid=grid, left=other, right=other)
    assert list(grid[:, 0] - other) == [2, 6, 10]


@simulated(2)
@fragment("datatypes.md", "Create_vector")
async def test_a_vector_is_a_column(comm, sample):
    values = np.zeros(3)
    await sample(comm=comm, matrix=np.arange(6.0).reshape(3, 2), rows=3, columns=2, values=values)
    assert list(values) == [0, 2 * comm.rank, 4 * comm.rank]


@simulated(2)
@fragment("datatypes.md", "BOTTOM")
async def test_addresses_gather_two_arrays(comm, sample):
    ids, weights = np.full(2, 7 + comm.rank, np.intc), np.full(3, 0.5 + comm.rank)
    await sample(comm=comm, ids=ids, weights=weights)
    assert [*ids, *weights] == [7, 7, 0.5, 0.5, 0.5]


@simulated(4)
@fragment("communicators.md", "Create_intercomm")
async def test_two_sides_are_merged(comm, sample):
    assert await (await sample(comm=comm)).everyone.allgather(comm.rank) == [0, 2, 1, 3]


@simulated(1)
@fragment("communicators.md", "Create_keyval")
async def test_an_attribute_is_closed_with_its_communicator(comm, sample):
    ran = await sample(comm=await comm.Dup(), cache=io.StringIO())
    ran.comm.Free()
    assert ran.cache.closed


@simulated(3)
@fragment("rma.md", "ticket")
async def test_each_rank_draws_another_ticket(comm, sample):
    assert sorted(await comm.allgather((await sample(comm=comm)).ticket[0])) == [0, 1, 2]


@simulated(2)
@fragment("darray.md", "mask=None")
async def test_the_signatures_of_gather_and_scatter_are_calls(comm, sample):
    a = await DistArray.zeros(comm, (4,))
    await sample(a=a, index=np.array([comm.rank]), values=5)
    assert list(await a.collect()) == [5, 5, 0, 0]


@pytest.mark.ranks(2, transport="shm")
@fragment("debugging.md", "reset=True")
async def test_counters_start_again(comm, sample):
    await comm.Allreduce(np.ones(9), np.zeros(9))
    assert (await sample(comm=comm, a=np.ones(2), b=np.zeros(2))).printed == [16]


@simulated(4, on_failure="continue")
@fragment("faults.md", "Shrink")
async def test_survivors_repeat_the_step(comm, sample):
    async def step(ranks):
        if comm.rank == 3:
            kill(3)
        return await ranks.allreduce(1)

    assert (await sample(comm=comm, step=step)).result == 3


@pytest.mark.ranks(2)
@fragment("faults.md", "checkpoint()")
async def test_state_is_saved_in_a_checkpoint(comm, sample, tmp_path):
    await sample(save_state=(tmp_path / "state").touch)
    assert await comm.allreduce((tmp_path / "state").exists()) == 2


@fragment("simulator.md", "latency=1")
async def test_rounds_are_counted(sample):
    await sample(simulate=simulate)  # It asserts its own answer.


claim("dask.md", "LocalCluster")  # tests/integrations/test_dask.py runs it

PARENT = claim("dynamic-processes.md", "Spawn(")
WORKER = claim("dynamic-processes.md", "Get_parent")


def test_spawned_workers_solve_the_task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "worker.py").write_text(f"import aiompi as MPI\nsolve = abs\n{WORKER().source}")
    before = "import sys, aiompi as MPI\ncomm, task = MPI.COMM_WORLD, -3\n"
    assert printed_by(f"{before}{PARENT().source}print(results)", 1, tmp_path) == ["[3, 3, 3, 3]"]


SERVER, CLIENT = claim("dynamic-processes.md", "Accept("), claim("dynamic-processes.md", "Connect(")
SERVER_AND_CLIENT = """\
import aiompi as MPI
comm = MPI.COMM_SELF
if MPI.COMM_WORLD.rank == 0:
{}
    await client.send("served", 0)
else:
    await MPI.Lookup_name("solver", MPI.Info.Create({{"timeout": "30"}}))
{}
    print(await server.recv())
"""


def test_a_client_finds_the_server_by_name(tmp_path, monkeypatch):
    monkeypatch.setenv("AIOMPI_NAME_DIRECTORY", str(tmp_path / "names"))
    script = SERVER_AND_CLIENT.format(
        *(indent(found().source, "    ") for found in (SERVER, CLIENT))
    )
    assert printed_by(script, 2, tmp_path) == ["served"]


SPAWNED_POOL = claim("pool.md", "Pool.spawn")


def test_a_spawned_pool_runs_a_collective(tmp_path):
    *lines, last = SPAWNED_POOL().source.splitlines()
    call, _, answer = last.partition("  # ")
    script = ["import aiompi as MPI", *lines, f"print({call})", "await pool.close()"]
    assert printed_by("\n".join(script), 1, tmp_path) == [answer]


@pytest.mark.ranks(1, timeout=30)
@fragment("pool.md", "pool.stream(")
async def test_a_stream_ends_with_its_loop(comm, sample):
    async with MPI.Pool(comm) as pool:
        assert (await sample(pool=pool)).printed == [10**9]


SERVE = claim("services.md", "Pool.serve(")


@fragment("services.md", "Pool.listen(")
async def test_a_gateway_calls_a_worker_that_started_first(sample, monkeypatch):
    monkeypatch.setenv("AIOMPI_SECRET", "the manual's")
    async with await MPI.Pool.listen("127.0.0.1:0") as earlier:
        names = {"MPI": MPI, "address": earlier.address, "predict": str, "generate": str.split}
    serving = asyncio.create_task(SERVE().run(names))
    async with asyncio.timeout(30):
        assert (await sample(address=earlier.address)).printed == ["7", "a", "prompt"]
    serving.cancel()
    await asyncio.wait([serving])


@simulated(1)
@fragment("services.md", "PoolCollector")
async def test_prometheus_shows_a_pools_figures(comm, sample):
    from prometheus_client import CollectorRegistry, generate_latest

    async with MPI.Pool(comm) as pool:
        await pool.submit(abs, 1)
        (registry := CollectorRegistry()).register((await sample()).PoolCollector(pool))
        text = generate_latest(registry).decode()
    assert "\npool_completed_total 1.0\n" in text
    assert re.search(r'pool_worker_responsive\{host=".+",pid="\d+"\} 1.0', text)


ROW = claim("performance.md", "SpeedRow")


def test_the_row_is_one_of_the_benchmarks():
    assert eval(ROW().source, vars(rows)) in rows.ROWS


HANDLER = claim("communicators.md", "Create_errhandler(")


def test_a_handler_prints_the_error(tmp_path):
    """In a process of its own, since setting a handler wraps the methods of `Comm`."""
    start = "import aiompi as MPI\ncomm = await MPI.join()\n"
    source = f"{start}{HANDLER().source}\ncomm.Call_errhandler(MPI.ERR_TAG)\n"
    assert printed_by(source, 1, tmp_path) == ["MPI_ERR_TAG"]


@simulated(1)
@fragment("communicators.md", "comm.py2f()")
async def test_an_id_leads_back_to_its_communicator(comm, sample):
    assert (await sample(comm=comm)).number == comm.handle


@simulated(2)
@fragment("starting.md", "Session.Init(")
async def test_a_session_gives_a_communicator(comm, sample):
    names = await sample()
    assert (names.solver.rank, names.solver.size, bool(names.session)) == (comm.rank, 2, False)


@pytest.mark.ranks(1)
@fragment("requests.md", "Grequest.Start(")
async def test_a_thread_completes_a_generalized_request(comm, sample):
    assert (await sample()).request.result() == "done"
