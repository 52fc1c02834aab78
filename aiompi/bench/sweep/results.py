"""The results of a sweep: their lines, their means against the targets, their file and picture."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean

from aiompi.bench.report import result_word, three_digits
from aiompi.bench.rows import MIB, size_name

TARGETS = {
    "shm": {"mean": 0.7, "worst family": 1.0, "worst cell": 1.5},
    "oversubscribed": {"mean": 1.0},
    "tcp": {"mean": 1.0},
    "ofi": {"mean": 1.1, "mean at 1 MiB": 1.1},
}
PROGRAM_TARGET = 1.0


@dataclass
class Result:
    """One cell's figures. `ratio` is 0 if there was no peer to compare with."""

    label: str
    group: str
    family: str
    size: int
    microseconds: dict[str, float] = field(default_factory=dict)
    ratio: float = 0
    peer: str = ""
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each of these peers could not run the cell."""
    failure: str = ""
    """Why aiompi could not."""


def merged(results: Iterable[Result]) -> list[Result]:
    """The last result of each cell."""
    return list({each.label: each for each in results}.values())


def save(path: Path, results: Iterable[Result]) -> None:
    lines = ",\n".join(json.dumps(asdict(each)) for each in merged(results))
    path.write_text(f"[\n{lines}\n]\n", "utf-8")


def load(path: Path) -> list[Result]:
    return [Result(**each) for each in json.loads(path.read_text("utf-8"))]


def heading(runners: Sequence[str], width: int) -> str:
    columns = [*runners, "ratio"] if len(runners) > 1 else runners
    return "Microseconds".ljust(width) + "".join(f" {each:>9}" for each in columns)


def line(result: Result, runners: Sequence[str], width: int) -> str:
    if result.failure:
        return f"{result.label:<{width}}  FAILED: {result.failure}"
    times = result.microseconds
    columns = [three_digits(times[name]) if name in times else "-" for name in runners]
    columns += [f"{result.ratio:.2f}"] * bool(result.ratio)
    skipped = "".join(f"  ({name} skipped: {why})" for name, why in result.skipped.items())
    return result.label.ljust(width) + "".join(f" {each:>9}" for each in columns) + skipped


def grouped(results: Iterable[Result], key: Callable[[Result], str]) -> dict[str, list[Result]]:
    """The results that have a ratio, by `key`."""
    groups: dict[str, list[Result]] = {}
    for each in results:
        if each.ratio:
            groups.setdefault(key(each), []).append(each)
    return groups


def mean(results: Iterable[Result]) -> float:
    """The geometric mean of the families' geometric means."""
    families = grouped(results, lambda each: each.family).values()
    return geometric_mean(geometric_mean(each.ratio for each in cells) for cells in families)


def calls_by_group(results: Iterable[Result]) -> dict[str, list[Result]]:
    return grouped((each for each in results if each.family != "programs"), lambda each: each.group)


def figure_line(name: str, value: float, target: float | None, remark: str = "") -> str:
    verdict = f"target {target:.2f} {result_word(value <= target):<6}" if target else ""
    return f"  {name:<20} {value:6.2f}  {verdict:<18}  {remark}".rstrip()


def summary(results: Sequence[Result]) -> str:
    lines = []
    for group, cells in calls_by_group(results).items():
        lines += ["", f"{group}: geometric means of {len(cells)} cells"]
        families = grouped(cells, lambda each: each.family)
        for family, members in families.items():
            worst = max(members, key=lambda each: each.ratio)
            remark = f"{len(members):4} cells, worst {worst.ratio:.2f}: {worst.label}"
            lines.append(f"  {family:<20} {mean(members):6.2f}  {remark}")
        family = max(families, key=lambda each: mean(families[each]))
        worst = max(cells, key=lambda each: each.ratio)
        figures = {
            "mean": (mean(cells), ""),
            "worst family": (mean(families[family]), family),
            "worst cell": (worst.ratio, worst.label),
        }
        if bulk := [each for each in cells if each.size == MIB]:
            figures["mean at 1 MiB"] = (mean(bulk), "")
        lines += [
            figure_line(name, value, TARGETS[group].get(name), remark)
            for name, (value, remark) in figures.items()
        ]
    if programs := [each for each in results if each.family == "programs" and each.ratio]:
        lines += ["", "Whole programs"]
        for each in programs:
            place, _, name, _ = each.label.split()
            lines.append(figure_line(name, each.ratio, PROGRAM_TARGET, place))
    counts = {
        "failed on aiompi": sum(bool(each.failure) for each in results),
        "could not be run by a peer": sum(bool(each.skipped) for each in results),
    }
    lines += [f"\nCells that {what}: {count}" for what, count in counts.items() if count]
    return "\n".join(lines)


COLOURS = {0: "#777", 8: "#0072b2", 1 << 10: "#56b4e9", 32 << 10: "#009e73", MIB: "#e69f00"}


def draw(path: Path, results: Sequence[Result]) -> None:
    """Draw every cell's ratio by family, with a panel for each group."""
    import matplotlib  # It is in the `bench` extra.
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    groups = grouped(results, lambda each: each.group)
    families = sorted(
        grouped(results, lambda each: each.family), key=lambda f: (f == "programs", f)
    )
    widths = [2 if group == "shm" else 1 for group in groups]
    figure = Figure(figsize=(3 + 2 * sum(widths), 1.8 + 0.33 * len(families)), layout="constrained")
    (panels,) = figure.subplots(
        1, len(groups), sharex=True, sharey=True, squeeze=False, width_ratios=widths
    )
    ratios = [1, *(each.ratio for each in results if each.ratio)]
    steps = (1, 3) if max(ratios) / min(ratios) > 30 else (1, 2, 5)
    legend = {}
    for axes, (group, cells) in zip(panels, groups.items(), strict=True):
        for size in sorted({each.size for each in cells}):
            alike = [each for each in cells if each.size == size]
            # Multiples of the golden ratio spread the dots evenly over the height of their row.
            rows = [
                families.index(c.family) + i * 0.618 % 1 * 0.7 - 0.35 for i, c in enumerate(alike)
            ]
            colour = COLOURS.get(size, "#cc79a7")
            dots = axes.scatter(
                [c.ratio for c in alike], rows, s=9, c=colour, alpha=0.7, linewidths=0
            )
            legend[size_name(size) if size else "no size"] = dots
        for family, members in grouped(cells, lambda each: each.family).items():
            row = families.index(family)
            (legend["family's mean"],) = axes.plot([mean(members)] * 2, [row - 0.4, row + 0.4], "k")
        legend["mpi4py"] = axes.axvline(1, color="#c00", linewidth=1)
        axes.set_title(group, fontsize=10)
        if calls := calls_by_group(cells).get(group):
            legend["mean"] = axes.axvline(mean(calls), color="k", linewidth=1, linestyle="--")
            axes.set_title(f"{group}: mean {mean(calls):.2f}", fontsize=10)
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=steps))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.tick_params(axis="x", labelsize=8)
        axes.set_axisbelow(True)
        axes.grid(axis="x", color="#eee")
    panels[0].set_yticks(range(len(families)), families)
    panels[0].set_ylim(len(families) - 0.4, -0.6)
    figure.supxlabel("aiompi's time as a share of the faster blocking mpi4py's", fontsize=10)
    figure.legend(legend.values(), legend, loc="outside right center", frameon=False, markerscale=2)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "aiompi"}):
        figure.savefig(path)
