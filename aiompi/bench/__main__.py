"""The driver: measures the chosen rows one after another, and prints each as it ends."""

import argparse
import os
import platform
import signal
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from types import FrameType

from aiompi.bench import report
from aiompi.bench.job import JobError
from aiompi.bench.measure import Bench, Times, variants
from aiompi.bench.options import parse
from aiompi.bench.probes.memory import mebibytes
from aiompi.bench.rows import MIB, LaunchRow, ProbeRow, SizeRow, SpeedRow
from aiompi.bench.runners import Aiompi, BlockingAiompi, Mpi4py, Runner
from aiompi.bench.sweep import driver, results

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def measure(bench: Bench, row: SpeedRow | LaunchRow | ProbeRow, runners: Sequence[str]) -> str:
    """Measure `row` and return its line."""
    if isinstance(row, SpeedRow):
        return report.speed_line(row, runners, bench.time_workload(row))
    if isinstance(row, LaunchRow):
        return report.speed_line(row, runners, bench.time_launch(row))
    if reason := row.why_unusable():
        return report.remark_line(row, f"skipped: {reason}")
    if row.needs_memory > MIB * mebibytes("MemAvailable", Path("/proc/meminfo").read_text()):
        return report.remark_line(row, f"skipped: needs {row.needs_memory // MIB} MiB of memory")
    return report.probe_line(row, bench.probe(row))


def run(options: argparse.Namespace, scratch: Path) -> int:
    """Print the tables, and return the exit status."""
    kind = BlockingAiompi if options.blocking else Aiompi
    own = kind(scratch, [prefix for _, prefix in options.peer])
    peers = [
        Mpi4py(name, prefix, scratch / f"peer{index}")
        for index, (name, prefix) in enumerate(options.peer)
    ]
    runners: list[Runner] = [own, *peers]
    names = [runner.name for runner in runners]
    for runner in runners:
        print(f"{runner.name}: {runner.description}")
    print(
        f"{len(os.sched_getaffinity(0))} cores, {platform.machine()}; "
        f"medians of {options.turns} turns of about {options.turn_ms:g} ms"
    )
    if options.sweep:
        return summarise(options, driver.run(own, peers, options))

    compared = variants(own, peers)
    headings = {
        ProbeRow: report.probe_heading(),
        SizeRow: report.size_heading([each.name for each in compared]),
    }
    by_size: dict[int, Times] = {}
    status, last_heading = 0, ""
    bench = Bench(own, peers, options.turns, options.turn_ms / 1000, options.timeout)
    with closing(bench):
        for row in options.chosen:
            heading = headings.get(type(row), report.speed_heading(names))
            if heading != last_heading:
                print(f"\n{heading}", flush=True)
                last_heading = heading
            try:
                if isinstance(row, SizeRow):
                    by_size[row.size] = bench.time_size(row)
                    print(report.size_line(row, by_size[row.size]), flush=True)
                else:
                    print(measure(bench, row, names), flush=True)
            except JobError as error:
                status = 1
                print(report.remark_line(row, "FAILED"), flush=True)
                print(error, file=sys.stderr)
                bench.close()
    if options.plot and by_size:
        report.draw(options.plot, compared, by_size)
    return status


def summarise(options: argparse.Namespace, measured: Sequence[results.Result]) -> int:
    """Report a sweep together with the results that were loaded, and return the exit status."""
    everything = results.merged([*options.loaded, *measured])
    print(results.summary(everything))
    if options.json:
        results.save(options.json, everything)
    if options.plot and any(each.ratio for each in everything):
        results.draw(options.plot, everything)
    return int(any(each.failure for each in everything))


def stop(number: int, frame: FrameType | None) -> None:
    """Exit through an exception, which ends every job. A second signal must not interrupt that."""
    for each in STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    sys.exit(128 + number)


def main() -> int:
    options = parse()
    if options.list:
        print("\n".join(row.label for row in options.chosen))
        return 0
    if options.source:
        for cell in options.chosen:
            workload, arguments = cell.workload()
            print(f"# {cell.label}\n{arguments.get('source', f'# See workloads{workload}')}")
        return 0
    if not options.chosen:
        return summarise(options, [])
    for number in STOP_SIGNALS:
        signal.signal(number, stop)
    with tempfile.TemporaryDirectory(prefix="aiompi-bench-") as scratch:
        try:
            return run(options, Path(scratch))
        except JobError as error:
            print(error, file=sys.stderr)
            return 1


if __name__ == "__main__":
    sys.exit(main())
