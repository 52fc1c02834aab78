"""Draws the table by size: latency and bandwidth. In an SVG, its text stays text."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.figure import Figure

from aiompi.bench.contenders import Contender, Kind
from aiompi.bench.measure import Times
from aiompi.bench.rows import size_name

COLOURS = {
    Kind.OWN: "#d55e00",
    Kind.BLOCKING: "#0072b2",
    Kind.ASYNCIO: "#009e73",
    Kind.LIMIT: "#777",
}
DASHES = ["-", "--", ":", "-."]
"""They tell apart the contenders of one kind."""


def draw(path: Path, contenders: Sequence[Contender], by_size: Mapping[int, Times]) -> None:
    """Write the medians of `by_size` to `path`."""
    sizes = sorted(by_size)
    figure = Figure(figsize=(11, 4), layout="constrained")
    latency, bandwidth = figure.subplots(1, 2)
    dashes = {kind: cycle(DASHES) for kind in Kind}
    for each in contenders:
        seconds = {size: median(by_size[size][each.name]) for size in sizes}
        dash, width = next(dashes[each.kind]), 2.4 if each.kind is Kind.OWN else 1.2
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
