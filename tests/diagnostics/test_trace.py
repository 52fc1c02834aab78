"""``--trace``: one valid timeline, with the right arrows, whatever becomes of the job."""

import itertools
import json
import signal
from collections import defaultdict

import pytest

from aiompi.diagnostics.trace_event import TraceEvent
from aiompi.errors import ArgumentValueError
from aiompi.launch.options import parse
from aiompi.launch.telemetry import TRACKS, TraceWriter


class Trace:
    """A trace file, held to the rules that viewers have."""

    def __init__(self, path):
        self.events = json.loads(path.read_text())
        names = self.of("M", "process_name")
        self.ranks = {event["pid"]: int(event["args"]["name"].split()[1]) for event in names}
        self.threads = defaultdict(list)
        for event in sorted(self.of("X"), key=lambda event: event["ts"]):
            self.threads[event["tid"]].append(event)
        for slices in self.threads.values():
            for one, following in itertools.pairwise(slices):
                assert one["ts"] + one["dur"] <= following["ts"]

    def of(self, phase, name=None):
        return [e for e in self.events if e["ph"] == phase and name in (None, e["name"])]

    def around(self, point):
        slices = self.threads[point["tid"]]
        (found,) = [each for each in slices if 0 < point["ts"] - each["ts"] < each["dur"]]
        return found

    def arrows(self):
        """Pairs of slices."""
        starts = {event["id"]: event for event in self.of("s")}
        assert len(starts) == len(self.of("s"))
        assert all(starts[end["id"]]["ts"] < end["ts"] for end in self.of("f"))
        return [(self.around(starts[end["id"]]), self.around(end)) for end in self.of("f")]


def test_every_kind_of_traffic_is_drawn_and_each_arrow_joins_its_own_message(launcher):
    source = """
        import numpy as np, aiompi as MPI
        comm = MPI.COMM_WORLD
        await comm.barrier()
        sizes = [1, 2, 1 << 20, 3, 4]
        if rank == 0:
            for n in sizes:
                await comm.Send(bytes(n), 1, tag=7)
        else:
            comm.discard(0, 7)
            receives = [await comm.Irecv(bytearray(1 << 20), 0, 7) for _ in sizes[1:]]
            for request in reversed(receives):
                await request
        await comm.Allreduce(np.ones(5), np.ones(5))
        window = await MPI.Win.Allocate(64, comm=comm)
        await window.Fence()
        for _ in range(3):
            await window.Put(np.ones(2), 1 - rank)
        await window.Fence()
        await window.Free()
        await comm.barrier(tag='"]\\n')
    """
    assert launcher.run("-n", 2, "--trace", "a b.json", source=source).returncode == 0
    trace = Trace(launcher.directory / "a b.json")
    arrows = trace.arrows()
    for send, receive in arrows:
        assert send["args"]["bytes"] == receive["args"]["bytes"]
        assert send["args"]["to"] == trace.ranks[receive["pid"]]
        assert receive["args"]["from"] == trace.ranks[send["pid"]]
    sizes = defaultdict(list)
    for send, receive in arrows:
        sizes[send["name"], receive["name"]].append(send["args"]["bytes"])
    assert sorted(sizes["Send", "Irecv"]) == [2, 3, 4, 1 << 20]
    assert sizes["Allreduce: send", "Allreduce: receive"] == [40, 40]
    assert [len(trace.of("X", name)) for name in ("Send", "Allreduce", "Put")] == [5, 2, 6]
    send = trace.of("X", "Send")[0]["args"]
    assert send["call"] == "Send(dest=1, tag=7)"
    assert "program.py:" in send["line"]
    assert trace.of("X", "barrier")[-1]["args"]["call"] == """barrier(tag='"]\\n', call 1)"""


def test_a_gathered_call_has_the_line_that_gathers_it(launcher):
    source = """
        import asyncio, aiompi
        async def main(comm):
            await asyncio.gather(comm.recv(), comm.ssend(1, 0))
        aiompi.run(main)
    """
    assert launcher.run("-n", 1, "--trace", "t.json", source=source).returncode == 0
    trace = Trace(launcher.directory / "t.json")
    (line,) = {call["args"]["line"] for call in trace.of("X", "recv") + trace.of("X", "ssend")}
    text = (launcher.directory / "program.py").read_text().splitlines()
    assert "gather" in text[int(line.rpartition(":")[2]) - 1]


def test_a_killed_rank_loses_nothing_that_it_had_finished(launcher):
    source = """
        import aiompi
        comm = aiompi.COMM_WORLD
        if rank == 1:
            for _ in range(500):
                await comm.recv()
            os.kill(os.getpid(), signal.SIGKILL)
        for number in range(500):
            await comm.send(number, 1)
        await comm.recv(source=1)
    """
    job = launcher.run("-n", 2, "--trace", "t.json", "--stats", source=source)
    assert job.returncode == 128 + signal.SIGKILL
    trace = Trace(launcher.directory / "t.json")
    assert len(trace.arrows()) == 500
    assert [trace.ranks[mark["pid"]] for mark in trace.of("i", "was killed by SIGKILL")] == [1]
    outcomes = [each["args"].get("outcome", "") for each in trace.of("X", "recv")]
    assert sum(outcome.startswith("ProcFailedError") for outcome in outcomes) == 1
    assert "aiompi: counters of rank 0; none came from rank 1\n" in job.err


@pytest.mark.parametrize(
    ("path", "reason"), [("no/t.json", "No such file or directory"), ("/dev/full", "No space left")]
)
def test_a_trace_that_cannot_be_written_is_reported_and_the_job_goes_on(launcher, path, reason):
    job = launcher.run("--trace", path, source="print('ran')")
    assert (job.returncode, job.lines) == (0, ["ran"])
    assert job.err.startswith(f"aiompi: can't write the trace to {path!r}: {reason}")
    assert job.err.count("\n") == 1


def test_a_forgotten_file_name_does_not_cost_the_program():
    with pytest.raises(ArgumentValueError, match="expected a file to write"):
        parse(["--trace", __file__, __file__], {})


def test_any_number_of_overlapping_operations_fits_a_fixed_number_of_rows(tmp_path):
    class NoTimers:
        def call_later(self, delay, callback):
            pass

    timeline = TraceWriter(str(tmp_path / "t.json"), (), NoTimers(), pytest.fail)
    timeline.on_join(0, 0)
    for number in range(1000):
        timeline.add(0, TraceEvent("irecv", False, number, 10**6 + 1000 * number, {}))
    timeline.close()
    trace = Trace(tmp_path / "t.json")
    assert (len(trace.of("X")), len(trace.threads)) == (1000, TRACKS)
    assert sum("began_us" in each["args"] for each in trace.of("X")) == 1000 - TRACKS
