"""A link benchmark from its settings to its exit status. Imported once torch is."""

from pathlib import Path

from rich.console import Console

from mc2_harness.cli import link_tables
from mc2_harness.launch.topology import Topology
from mc2_harness.tools.link.benchmark import Benchmark, LinkFailure, open_link_ranks
from mc2_harness.tools.link.figures import LinkRun, new_folder, write_csv
from mc2_harness.tools.link.settings import LinkSettings


def benchmark(settings: LinkSettings, topology: Topology, ranks: int, out: Path, timeout: float) -> int:
    with open_link_ranks(topology, settings) as cluster:
        if not topology.is_leader:
            return cluster.follow()
        backend = "hccl" if settings.device == "npu" else "gloo"
        transport = backend if settings.transport == "torch" else f"memfabric {settings.data_op_type}"
        run, folder = LinkRun(settings.device, transport, ranks), new_folder(out)
        console = Console(soft_wrap=True, highlight=False, markup=False, emoji=False)
        console.print(run.title + (", which says nothing about an NPU" if settings.device == "cpu" else ""))
        try:
            _measure(Benchmark(cluster, settings, run, timeout), settings, run, console)
        except BaseException as error:
            run.failure = str(error) or "interrupted"
            if not isinstance(error, LinkFailure):
                raise
            console.print(f"\nFAIL  {error}", style="bold red")
        finally:
            _save(run, folder, console)
        status = int(bool(run.failure or run.weak_links))
        cluster.finish(status)
        return status


def _measure(job: Benchmark, settings: LinkSettings, run: LinkRun, console: Console) -> None:
    for part in settings.parts:
        with console.status(f"measuring the {part}", refresh_per_second=1):
            job.measure(part)
        for block in link_tables.describe(run, part):
            console.print(block)
    console.print("\nevery byte arrived unchanged")


def _save(run: LinkRun, folder: Path, console: Console) -> None:
    if not run.figures:
        folder.rmdir()
        return
    write_csv(run, folder / "link.csv")
    from mc2_harness.tools.link.plot import write_plot

    write_plot(run, folder / "link.png")
    console.print(f"link.csv and link.png: {folder}")
