"""The sweep covers the API, checks its data, and reports its means. No test asserts a speed."""

import ast
import os
import random
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import aiompi as MPI
from aiompi.bench.blocking import blocking_source
from aiompi.bench.options import parse
from aiompi.bench.sweep import results
from aiompi.bench.sweep.cells import PLACES, Cell, choose, every_cell, matches
from aiompi.bench.sweep.loops import LARGE_OBJECTS, is_awaited, public_calls, write_loop
from aiompi.bench.sweep.results import Result
from aiompi.bench.workloads.base import WorkloadServer, WrongDataError
from aiompi.bench.workloads.generated import Generated

NO_CELL = {
    "It cannot be repeated.": r"Comm\.(Abort|Revoke)|File\.Delete",
    "It starts or joins another job.": r"\w+\.(Spawn(_multiple)?|Accept|Connect|Disconnect|Join)",
    "The peers need a fault-tolerant mode for it.": r"Comm\.(?i:i?(agree|shrink))",
    "mpi4py has no such call.": r"\w*[Cc]omm\.(i(?!m?probe|recv|[bs]?send)\w+|messages|discard"
    r"|wait_failed)|Win\.locked",
    "It is timed in the loop of the call that it belongs with.": r"(Win|File)\.(Start|Complete"
    r"|Wait|Unlock_all|[Ff]ree|Close|Seek(_shared)?)",
}
LOCAL = (
    r"(Get|Set|Is|Delete)_\w+|[Ff]ree|\w+_(keyval|errhandler|map)|Compare|Shift|Ack_failed"
    r"|Attach(_buffer)?|Detach|Shared_query|tomemory|transport|f2py|py2f|toint|from(int|handle)"
    r"|[Cc]ancel(led)?|done|result|exception|get_loop|\w+_done_callback"
)


@cache
def sweep() -> list[Cell]:
    return choose([], [], everything=False, sample=0, seed=0)


def test_every_public_call_that_communicates_has_a_cell() -> None:
    measured = {cell.call for cell in sweep()}
    without = [call for call in public_calls() if call not in measured]
    for reason, pattern in NO_CELL.items():
        excused = [call for call in without if re.fullmatch(pattern, call)]
        assert excused, f"no call needs the reason {reason!r}"
        without = [call for call in without if call not in excused]
    for call in without:
        owner, name = call.split(".")
        assert re.fullmatch(LOCAL, name), f"{call} needs a recipe in aiompi.bench.sweep.loops"
        assert not is_awaited(getattr(getattr(MPI, owner), name)), f"{call} is not local"


def test_each_family_is_measured_in_all_its_variations_and_on_every_set_up() -> None:
    def kinds(cells):
        return {(cell.family, cell.size, cell.variation) for cell in cells}

    shm = PLACES[0]
    assert kinds(cell for cell in sweep() if cell.place is shm) == kinds(every_cell([shm]))
    families = {cell.family for cell in sweep()}
    for place in PLACES:
        assert {cell.family for cell in sweep() if cell.place is place} == families
    assert len({cell.label for cell in sweep()}) == len(sweep())


def test_a_loop_makes_its_call_and_each_variation_changes_it() -> None:
    for call in public_calls():
        if plain := write_loop(call):
            assert f".{plain.name}(" in plain.arguments()["source"], call
            for variation in plain.offered:
                varied = write_loop(call, variation=variation)
                assert varied.arguments() != plain.arguments(), (call, variation)


def test_the_peers_get_the_same_loop_without_await() -> None:
    source = blocking_source(write_loop("Comm.Gatherv", 8, "[buf, type]").arguments()["source"])
    assert "comm.Gatherv([s, MPI.DOUBLE], [r, cr, MPI.DOUBLE], root)" in source
    assert not any(isinstance(node, ast.Await) for node in ast.walk(ast.parse(source)))


def spoil(workload) -> bool:
    """Damage the last thing that this rank received. False if it received nothing."""
    if not isinstance(workload, Generated):
        if spoiled := len(workload.result) > 0:
            workload.result = [np.add(each, 1) for each in workload.result]
        return spoiled
    if workload.outputs:
        workload.outputs[-1][0][-1] = 0
    elif workload.expected is not None:
        workload.scope["got"] = [workload.scope["got"]]
    return bool(workload.outputs) or workload.expected is not None


async def notices(workload) -> bool:
    try:
        await workload.check()
    except WrongDataError:
        return True
    return False


@pytest.mark.ranks([2, 4], timeout=120)
@pytest.mark.slow
async def test_cells_run_and_notice_wrong_and_missing_data(comm: MPI.Intracomm) -> None:
    places = [next(place for place in PLACES if place.setup.ranks == comm.size)]
    small = [cell for cell in every_cell(places) if cell.size <= 1024]
    cells = random.Random(1).sample([c for c in small if c.variation not in LARGE_OBJECTS], 40)
    if comm.size == 2:
        cells += [cell for cell in small if cell.size <= 8 and not cell.variation]
    server = WorkloadServer(comm, comm)
    for cell in cells:
        name, arguments = cell.workload()
        load = {"workload": name, "size": cell.size, "pkl5": False, "arguments": arguments}
        await server.handle(load)
        workload = server.workload
        await workload.take_turn(2)
        if cell.family != "constructors" and "barrier" not in cell.call.lower():
            spoiled = spoil(workload)
            assert await comm.allreduce(spoiled, MPI.LOR), cell.label
            assert await notices(workload) or not spoiled, cell.label
            workload.forget()
            assert await notices(workload) or not spoiled, cell.label
    await server.workload.close()


@pytest.mark.ranks(2, timeout=30)
async def test_a_communicator_with_the_wrong_order_is_noticed(comm: MPI.Intracomm) -> None:
    arguments = write_loop("Comm.Split").arguments()
    arguments["source"] = arguments["source"].replace("Split(k, rank)", "Split(k, -rank)")
    workload = Generated(comm, 0, **arguments)
    await workload.open()
    with pytest.raises(WrongDataError):
        await workload.take_turn(1)
    await workload.close()


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("shm, Gatherv ,1 KiB", True),
        ("Gather*,[buf, type]", True),
        ("v and w", True),
        ("Gather", False),
        ("gatherv", False),
        ("shm,8 B", False),
    ],
)
def test_a_filter_matches_whole_words(text: str, found: bool) -> None:
    assert matches("shm v and w: Gatherv 1 KiB [buf, type]", text) == found


def test_a_sample_depends_only_on_its_seed() -> None:
    def sample(seed: str) -> list[Cell]:
        return parse(["--sweep", "--transport", "ofi", "--sample", "9", "--seed", seed]).chosen

    first = sample("1")
    assert len(first) == 9
    assert first == sample("1") != sample("2")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--sweep", "--transport", "ofi", "-k", "pigeon"], "no cell matches 'pigeon'"),
        (["--sweep", "--load", os.devnull], "expected a file of --json"),
        (["--sweep", "--json", "/nonexistent/a.json"], "there is no directory /nonexistent"),
        (["--sample", "3"], "--sample needs --sweep"),
    ],
)
def test_a_bad_option_is_named(arguments, message, capsys) -> None:
    with pytest.raises(SystemExit, match="2"):
        parse(arguments)
    assert message in capsys.readouterr().err


def result(family: str, call: str, ratio: float) -> Result:
    return Result(f"shm {family}: {call} plain", "shm", family, 0, ratio=ratio)


def test_families_count_alike_and_programs_and_cells_without_a_peer_do_not() -> None:
    summary = results.summary(
        [
            *(result("sends", call, ratio) for call, ratio in zip("abc", (1, 2, 4), strict=True)),
            result("probes", "d", 0.125),
            result("probes", "e", 0),
            result("programs", "SampleSort", 9),
        ]
    )
    assert re.search(r"\n  mean +0.50 +target 0.70 ok", summary)
    assert re.search(r"worst family +2.00 +target 1.00 MISSED +sends", summary)
    assert re.search(r"worst cell +4.00 +target 1.50 MISSED +shm sends: c", summary)
    assert re.search(r"SampleSort +9.00 +target 1.00 MISSED", summary)


def test_saved_results_are_merged_and_drawn(tmp_path: Path) -> None:
    old, new = tmp_path / "old.json", tmp_path / "new.json"
    results.save(old, [result("sends", "a", 8), result("probes", "b", 2)])
    results.save(new, [result("sends", "a", 0.125)])
    options = parse(["--sweep", "--load", str(old), "--load", str(new)])
    assert options.chosen == []
    results.draw(tmp_path / "cells.svg", results.merged(options.loaded))
    assert "shm: mean 0.50" in (tmp_path / "cells.svg").read_text()


def test_the_command_times_cells_and_saves_them(tmp_path: Path) -> None:
    command = [sys.executable, "-m", "aiompi.bench", "--sweep", "--transport", "tcp", "--quick"]
    command += ["-k", "Bcast 8 B plain", "-k", "SampleSort", "--json", str(tmp_path / "a.json")]
    run = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (run.returncode, run.stderr) == (0, "")
    assert re.search(r"^tcp rooted: Bcast 8 B plain +\d", run.stdout, re.MULTILINE)
    assert [list(each.microseconds) for each in results.load(tmp_path / "a.json")] == [
        ["aiompi"]
    ] * 2
