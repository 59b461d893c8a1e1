"""What a link benchmark shows."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import median

from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

from mc2_harness.tools.link.figures import Direction, Figure, LinkRun, size_text
from mc2_harness.tools.link.settings import BATCH_BLOCKS

_WIDEST_MATRIX = 8
_PERCENTILES = ("p50", "p90", "p99")


def describe(run: LinkRun, part: str) -> Iterator[RenderableType]:
    return {"transfers": _transfers, "collectives": _collectives, "pairs": _pairs}[part](run)


def _transfers(run: LinkRun) -> Iterator[RenderableType]:
    figures = run.part("transfers")
    route, threads = figures[0].route, figures[0].threads
    yield f"\nTransfers, {route}, {threads} thread{'s' * (threads != 1)}, batches of {BATCH_BLOCKS} blocks"
    yield _table(
        ("block", "latency us", *_PERCENTILES, "calls", "throughput GB/s", "batches"),
        (
            (size_text(single.size_bytes), *_times(single), f"{batch.gb_per_s:.2f}", str(batch.calls))
            for single, batch in zip(figures[::2], figures[1::2], strict=True)
        ),
    )


def _collectives(run: LinkRun) -> Iterator[RenderableType]:
    figures = run.part("collectives")
    for name in dict.fromkeys(figure.operation for figure in figures):
        yield f"\n{name}, {run.world_size} ranks"
        yield _table(
            ("size", "time us", *_PERCENTILES, "calls", "algorithm GB/s", "bus GB/s"),
            (
                (
                    size_text(each.size_bytes),
                    *_times(each),
                    f"{each.gb_per_s:.3f}",
                    f"{each.bus_gb_per_s:.3f}",
                )
                for each in figures
                if each.operation == name
            ),
        )


def _pairs(run: LinkRun) -> Iterator[RenderableType]:
    by_size, ranks = run.pairs_by_size(), range(run.world_size)
    small, large = min(by_size), max(by_size)
    yield f"\nPairs, GB/s of the median {size_text(large)} write"
    if len(ranks) <= _WIDEST_MATRIX:
        rates = {route: f"{figure.median_gb_per_s:.2f}" for route, figure in by_size[large].items()}
        rows = ([str(sender), *(rates.get(Direction(sender, to), "-") for to in ranks)] for sender in ranks)
        yield _table(("from \\ to", *map(str, ranks)), rows)
    for kind in sorted({run.kind_of(route) for route in by_size[large]}, reverse=True):
        routes = [route for route in by_size[large] if run.kind_of(route) == kind]
        rate = median(by_size[large][route].median_gb_per_s for route in routes)
        delay = median(by_size[small][route].p50_us for route in routes)
        alone = "; one pair, so only its two directions are compared" if len(routes) == 2 else ""
        yield f"{kind}: typically {rate:.2f} GB/s, and {delay:.0f} us for {size_text(small)}{alone}"
    for weak in run.weak_links:
        yield Text(
            f"WEAK  {weak.route} ({run.kind_of(weak.route)}): {size_text(weak.size_bytes)} take "
            f"{weak.time_us:.0f} us, {weak.time_us / weak.reference_us:.1f} times that of {weak.reference}",
            "bold red",
        )
    if not run.weak_links:
        yield "no link is weaker than the others of its kind"


def _times(figure: Figure) -> list[str]:
    percentiles = (f"{time:.0f}" for time in (figure.p50_us, figure.p90_us, figure.p99_us))
    return [f"{figure.time_us:.2f}", *percentiles, str(figure.calls)]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(*(Column(name, justify="right", overflow="fold") for name in header), box=None)
    for row in rows:
        table.add_row(*row)
    return table
