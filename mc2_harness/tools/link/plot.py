"""A link benchmark as one picture."""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Picture
from matplotlib.ticker import FuncFormatter, MaxNLocator

from mc2_harness.results.files import replace_file
from mc2_harness.tools.link.figures import BATCH_WRITE, WRITE, LinkRun, size_text

_PANEL_INCHES = 5.0, 3.8


def write_plot(run: LinkRun, path: Path) -> None:
    panels: list[Callable[[Axes, LinkRun], None]] = []
    if run.part("transfers"):
        panels += [_latency, _throughput]
    if run.part("collectives"):
        panels += [_collective_times, _bus_bandwidth]
    panels += [partial(_pairs, size=size) for size in run.pairs_by_size()]
    rows, (width, height) = (len(panels) + 1) // 2, _PANEL_INCHES
    picture = Picture(figsize=(2 * width, rows * height), layout="constrained")
    picture.suptitle(f"{run.title}{' (FAILED)' if run.failure else ''}")
    for index, draw in enumerate(panels):
        draw(picture.add_subplot(rows, 2, index + 1), run)
    content = io.BytesIO()
    picture.savefig(content, format="png")
    replace_file(path, content.getvalue())


def _latency(axes: Axes, run: LinkRun) -> None:
    for column, label in {"time_us": "wall time / calls", "p50_us": "p50", "p99_us": "p99"}.items():
        _curve(axes, run, WRITE, column, label)
    axes.set(title=f"Latency, {run.part('transfers')[0].route}", ylabel="us", yscale="log")


def _throughput(axes: Axes, run: LinkRun) -> None:
    _curve(axes, run, BATCH_WRITE, "gb_per_s", "batches")
    _curve(axes, run, WRITE, "gb_per_s", "single blocks")
    axes.set(title=f"Throughput, {run.part('transfers')[0].route}", ylabel="GB/s", ylim=0)


def _collective_times(axes: Axes, run: LinkRun) -> None:
    _collectives(axes, run, "time_us")
    axes.set(title="Collectives: time", ylabel="us", yscale="log")


def _bus_bandwidth(axes: Axes, run: LinkRun) -> None:
    _collectives(axes, run, "bus_gb_per_s")
    axes.set(title="Collectives: bus bandwidth", ylabel="GB/s", ylim=0)


def _collectives(axes: Axes, run: LinkRun, column: str) -> None:
    for name in dict.fromkeys(figure.operation for figure in run.part("collectives")):
        _curve(axes, run, name, column, name)


def _curve(axes: Axes, run: LinkRun, operation: str, column: str, label: str) -> None:
    figures = [each for each in run.figures if each.operation == operation and each.part != "pairs"]
    sizes = [figure.size_bytes for figure in figures]
    axes.plot(sizes, [getattr(figure, column) for figure in figures], marker=".", label=label)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: size_text(size)))
    axes.grid(alpha=0.3)
    axes.legend()


def _pairs(axes: Axes, run: LinkRun, size: int) -> None:
    rates = np.full((run.world_size, run.world_size), np.nan)
    for route, figure in run.pairs_by_size()[size].items():
        rates[route] = figure.median_gb_per_s
    axes.figure.colorbar(axes.imshow(rates, vmin=0), label="GB/s")
    for weak in run.weak_links:
        axes.plot(weak.route.receiver, weak.route.sender, "rx", markersize=10, markeredgewidth=2)
    marks = " (x: weak)" if run.weak_links else ""
    axes.set(title=f"Pairs, {size_text(size)}{marks}", xlabel="receiver", ylabel="sender")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
