"""The text of the tables. Columns have fixed widths, so that a row can print as soon as it ends."""

import math
from collections.abc import Mapping, Sequence
from statistics import median

from aiompi.bench.probes import Reading
from aiompi.bench.rows import ROWS, LaunchRow, ProbeRow, Row, SizeRow, SpeedRow
from aiompi.bench.turns import ratio_to_fastest

LABEL_WIDTH = max(len(row.label) for row in ROWS)


def three_digits(value: float) -> str:
    """`value` with about three significant digits, and no exponent."""
    decimals = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{round(value, decimals):,.{min(max(decimals, 0), 3)}f}"


def line(label: str, cells: Sequence[str], remark: str = "") -> str:
    columns = "".join(f" {cell:>10}" for cell in cells)
    return f"{label:<{LABEL_WIDTH}}{columns}  {remark}".rstrip()


def verdict(met: bool) -> str:
    return "ok" if met else "MISSED"


def speed_heading(runners: Sequence[str]) -> str:
    """`runners` begins with aiompi, here and in `speed_line`."""
    comparison = ["ratio", "quartiles", "target"] if len(runners) > 1 else []
    return line("Microseconds", [*runners, *comparison])


def speed_line(
    row: SpeedRow | LaunchRow, runners: Sequence[str], times: Mapping[str, Sequence[float]]
) -> str:
    cells = [three_digits(1e6 * median(times[name])) if name in times else "-" for name in runners]
    ratio = ratio_to_fastest(runners[0], times)
    if ratio is None:
        return line(row.label, cells)
    cells += [f"{ratio.median:.2f}", f"{ratio.low:.2f}-{ratio.high:.2f}", f"{row.target:.2f}"]
    return line(row.label, cells, f"{verdict(ratio.median <= row.target):<6}  {ratio.peer}")


def size_heading(contenders: Sequence[str]) -> str:
    return line("Microseconds one way", contenders)


def size_line(row: SizeRow, times: Mapping[str, Sequence[float]]) -> str:
    cells = [three_digits(1e6 * median(each)).rjust(len(name)) for name, each in times.items()]
    return line(row.label, cells)


def probe_heading() -> str:
    return line("At the same time", ["aiompi", "target"])


def probe_line(row: ProbeRow, reading: Reading) -> str:
    limit = row.limit
    value = f"{three_digits(reading.value)} {limit.unit}"
    target = f"{'>=' if limit.at_least else '<'} {limit.bound:g} {limit.unit}"
    remark = f"{verdict(limit.admits(reading.value)):<6}  {reading.remark}"
    return line(row.label, [value, target], remark)


def remark_line(row: Row, remark: str) -> str:
    """A row that has no figure."""
    return line(row.label, [], remark)
