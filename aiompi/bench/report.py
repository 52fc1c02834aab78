"""The tables and the plot. Columns have fixed widths, so that a row can print when it ends."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from statistics import median

from aiompi.bench.measure import Times, Variant, VariantKind, ratio_to_fastest
from aiompi.bench.probes import Reading
from aiompi.bench.rows import ROWS, LaunchRow, ProbeRow, Row, SizeRow, SpeedRow, size_name

LABEL_WIDTH = max(len(row.label) for row in ROWS)


def three_digits(value: float) -> str:
    """`value` with about three significant digits, and no exponent."""
    decimals = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{round(value, decimals):,.{min(max(decimals, 0), 3)}f}"


def line(label: str, cells: Sequence[str], remark: str = "") -> str:
    columns = "".join(f" {cell:>10}" for cell in cells)
    return f"{label:<{LABEL_WIDTH}}{columns}  {remark}".rstrip()


def result_word(met: bool) -> str:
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
    return line(row.label, cells, f"{result_word(ratio.median <= row.target):<6}  {ratio.peer}")


def size_heading(variants: Sequence[str]) -> str:
    return line("Microseconds one way", variants)


def size_line(row: SizeRow, times: Mapping[str, Sequence[float]]) -> str:
    cells = [three_digits(1e6 * median(each)).rjust(len(name)) for name, each in times.items()]
    return line(row.label, cells)


def probe_heading() -> str:
    return line("At the same time", ["aiompi", "target"])


def probe_line(row: ProbeRow, reading: Reading) -> str:
    limit = row.limit
    value = f"{three_digits(reading.value)} {limit.unit}"
    target = f"{'>=' if limit.at_least else '<'} {limit.bound:g} {limit.unit}"
    remark = f"{result_word(limit.is_met_by(reading.value)):<6}  {reading.remark}"
    return line(row.label, [value, target], remark)


def remark_line(row: Row, remark: str) -> str:
    """A row that has no figure."""
    return line(row.label, [], remark)


COLOURS = {
    VariantKind.OWN: "#d55e00",
    VariantKind.BLOCKING: "#0072b2",
    VariantKind.ASYNCIO: "#009e73",
    VariantKind.LIMIT: "#777",
}
DASHES = ["-", "--", ":", "-."]
"""They distinguish the variants of one kind."""


def draw(path: Path, variants: Sequence[Variant], by_size: Mapping[int, Times]) -> None:
    """Write the medians of `by_size` to `path`."""
    import matplotlib  # It is in the `bench` extra.
    from matplotlib.figure import Figure

    sizes = sorted(by_size)
    figure = Figure(figsize=(11, 4), layout="constrained")
    latency, bandwidth = figure.subplots(1, 2)
    dashes = {kind: cycle(DASHES) for kind in VariantKind}
    for each in variants:
        seconds = {size: median(by_size[size][each.name]) for size in sizes}
        dash, width = next(dashes[each.kind]), 2.4 if each.kind is VariantKind.OWN else 1.2
        style = {"color": COLOURS[each.kind], "linewidth": width, "label": each.name}
        latency.loglog(sizes, [1e6 * seconds[size] for size in sizes], dash, **style)
        bandwidth.loglog(sizes, [size / seconds[size] / 1e9 for size in sizes], dash, **style)
    for axes, title in [(latency, "Time one way, µs"), (bandwidth, "Bandwidth, GB/s")]:
        axes.set_title(title)
        axes.set_xticks(sizes, [size_name(size) for size in sizes], fontsize=8)
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.minorticks_off()
        axes.grid(color="#eee")
    figure.legend(*latency.get_legend_handles_labels(), loc="outside right center", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "aiompi"}):
        figure.savefig(path)
