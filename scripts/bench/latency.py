"""Collectives on a network with latency, beside Open MPI and the bounds.

It is one of 25 Gbit/s and 25 µs, slowed 500 times, so that a time shows rounds and bytes, and not this machine's processors.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from contenders import Contender
from hosts import BUILD, RINGD, ROOT, TESTCLUSTER, Hosts, open_hosts, run, say
from samples import KIB, MIB, Results, Sample, ratio, show_layout, show_number, show_ratio, show_size, table

MBITS, DELAY_MICROSECONDS = 50, 12500
BOUNDED = ("all-reduce", "all-gather", "reduce-scatter")
CALLS = (*BOUNDED, "broadcast", "reduce", "all-to-all", "barrier")
SOURCE = str(Path(__file__).with_name("calls.c"))


def bound(call: str, nodes: int, size: int) -> float:
    """The microseconds of an algorithm that has one partner in each round."""
    rounds, whole = math.ceil(math.log2(nodes)), size * 8 / MBITS
    half = rounds * DELAY_MICROSECONDS + whole * (nodes - 1) / nodes
    return min(2 * half, rounds * (DELAY_MICROSECONDS + whole)) if call == "all-reduce" else half


@dataclass(frozen=True)
class Slowed:
    """Each layout gets a cluster of its own. A series is named "call/contender"."""

    name: str = "latency"
    layouts: tuple[str, ...] = ("3x1", "8x1", "12x1", "24x1", "6x2")
    sizes: tuple[int, ...] = (8, 16 * KIB, 64 * KIB, 256 * KIB, MIB)

    def can_run(self, hosts: Hosts, layout: str) -> bool:
        return hosts.clustered

    def run(self, _: Hosts, layout: str, peers: list[Contender], rounds: int) -> Iterator[Sample]:
        nodes, ranks = map(int, layout.split("x"))
        ours, theirs, library = str(BUILD / "calls"), str(BUILD / "calls-mpi"), ROOT / "bin"
        run(["make", "-C", str(ROOT), "lib"])
        run(["cc", "-O2", "-DRINGD", f"-I{ROOT}/client/c", "-o", ours, SOURCE, f"{library}/libringd.so.1", f"-Wl,-rpath,{library}"])
        run(["mpicc.openmpi", "-O2", "-o", theirs, SOURCE])
        slots = ",".join(f"node{node + 1:02}:{ranks}" for node in range(nodes))
        launchers = {
            "ringd": ["srun", "--quiet", f"-N{nodes}", f"--ntasks-per-node={ranks}", RINGD, "run", "--", ours],
            "Open MPI": ["mpirun.openmpi", "--bind-to", "none", "-H", slots, "--mca", "mpi_yield_when_idle", "1", theirs],
        }
        cells = [(call, size) for call in CALLS for size in (self.sizes[:1] if call == "barrier" else self.sizes)]
        with open_hosts(clustered=True, nodes=nodes) as hosts:
            run([TESTCLUSTER, "rate", str(MBITS)], hosts.env)
            run([TESTCLUSTER, "delay", str(DELAY_MICROSECONDS)], hosts.env)
            for contender, launcher in launchers.items():
                say(f"{self.name} {layout} {contender}")
                times = run(hosts.on("head", [*launcher, *(f"{call}:{size}" for call, size in cells)]), hosts.env).split()
                for (call, size), time in zip(cells, times, strict=True):
                    yield Sample(self.name, layout, f"{call}/{contender}", size, float(time))

    def render(self, results: Results) -> str:
        rows = (
            [show_layout(layout), series, *(show_number(results.cell(layout, series, size)) for size in results.sizes)]
            for layout, series in itertools.product(results.layouts, sorted(results.series))
        )
        return f"{in_brief(results)}\n\n{table(['Layout', 'µs per call', *map(show_size, results.sizes)], rows, labels=2)}"


def in_brief(results: Results) -> str:
    """The lowest and the highest ratio over the sizes."""

    def span(layout: str, call: str, rival: str) -> str:
        nodes = int(layout.partition("x")[0])
        theirs = {
            size: bound(call, nodes, size) if rival == "Bound" else results.cell(layout, f"{call}/{rival}", size) for size in results.sizes
        }
        known = sorted(cell for size, time in theirs.items() if (cell := ratio(time, results.cell(layout, f"{call}/ringd", size))))
        return " to ".join(dict.fromkeys(map(show_ratio, known[:1] + known[-1:])))

    pairs = [*(("Bound", call) for call in BOUNDED), *(("Open MPI", call) for call in CALLS)]
    rows = ([f"{rival} ÷ ringd", call, *(span(layout, call, rival) for layout in results.layouts)] for rival, call in pairs)
    return table(["Ratio", "Call", *map(show_layout, results.layouts)], rows, labels=2)
