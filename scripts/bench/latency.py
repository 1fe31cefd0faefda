"""Collectives on a network with latency, beside Open MPI and the bounds.

It is one of 25 Gbit/s and 25 µs, slowed 500 times or more, so that a time shows rounds and bytes, and not this machine's processors.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import turns
from contenders import Contender, compile_calls
from hosts import RINGD, TESTCLUSTER, Hosts, open_hosts, run, say
from samples import KIB, MIB, Results, Sample, ratio, show_layout, show_ratio, show_size, table
from tables import TCP_SHARE

MBITS, DELAY_MICROSECONDS = 50, 12500
BOUNDED = ("all-reduce", "all-gather", "reduce-scatter")
CALLS = (*BOUNDED, "broadcast", "reduce", "barrier", "all-to-all", "gather", "scatter", "send")


def slowdown(nodes: int) -> int:
    """How many times slower still the network must be, for two cores to carry all nodes' packets."""
    return 1 if nodes <= 16 else 4


def bound(call: str, nodes: int, size: int) -> float:
    """The microseconds of an algorithm that has one partner in each round."""
    rounds, whole = math.ceil(math.log2(nodes)), size * 8 / MBITS
    half = rounds * DELAY_MICROSECONDS + whole * (nodes - 1) / nodes
    return slowdown(nodes) * (min(2 * half, rounds * (DELAY_MICROSECONDS + whole)) if call == "all-reduce" else half)


def time_calls(part: str, layout: str, hosts: Hosts, pace: str, cells: list[tuple[str, int]]) -> Iterator[Sample]:
    say(f"{part} {layout}")
    nodes, ranks = map(int, layout.split("x"))
    slots = ",".join(f"node{node + 1:02}:{ranks}" for node in range(nodes))
    launcher = ["mpirun.openmpi", "--bind-to", "none", "-H", slots, "--mca", "mpi_yield_when_idle", "1", RINGD, "run", "--"]
    command = [*launcher, compile_calls("ompi4", ["mpicc.openmpi"], []), pace, "api", "mpi", *(f"{call}:{size}" for call, size in cells)]
    return turns.take_turns(part, layout, "Open MPI", run(hosts.on("head", command), hosts.env), cells)


@dataclass(frozen=True)
class Slowed:
    """Each layout gets a cluster of its own."""

    name: str = "latency"
    layouts: tuple[str, ...] = ("3x1", "8x1", "12x1", "24x1", "6x2")
    sizes: tuple[int, ...] = (8, 16 * KIB, 64 * KIB, 256 * KIB, MIB)

    def can_run(self, hosts: Hosts, layout: str) -> bool:
        return hosts.clustered

    def run(self, _: Hosts, layout: str, peers: list[Contender], rounds: int) -> Iterator[Sample]:
        nodes = int(layout.partition("x")[0])
        with open_hosts(clustered=True, nodes=nodes) as hosts:
            run([TESTCLUSTER, "rate", str(MBITS / slowdown(nodes))], hosts.env)
            run([TESTCLUSTER, "delay", str(DELAY_MICROSECONDS * slowdown(nodes))], hosts.env)
            for calls in zip(CALLS[::2], CALLS[1::2], strict=True):  # all together would outlast a command's deadline
                cells = [(call, size) for call in calls for size in (self.sizes[:1] if call == "barrier" else self.sizes)]
                yield from time_calls(self.name, layout, hosts, "once", cells)

    def render(self, results: Results) -> str:
        return f"{in_brief(results)}\n\n{turns.times(results)}"


def crowd_mbits(size: int) -> int:
    """On faster links, the two cores that all nodes share would be the limit."""
    return 10 if size <= MIB else 20


@dataclass(frozen=True)
class Crowd:
    """All-reduce on many nodes, whose links have a limit and no delay."""

    name: str = "crowd"
    layouts: tuple[str, ...] = ("40x1",)
    sizes: tuple[int, ...] = (256 * KIB, MIB, 8 * MIB, 64 * MIB)

    def can_run(self, hosts: Hosts, layout: str) -> bool:
        return hosts.clustered

    def run(self, _: Hosts, layout: str, peers: list[Contender], rounds: int) -> Iterator[Sample]:
        with open_hosts(clustered=True, nodes=int(layout.partition("x")[0])) as hosts:
            for mbits, sizes in itertools.groupby(self.sizes, crowd_mbits):
                run([TESTCLUSTER, "rate", str(mbits)], hosts.env)
                yield from time_calls(self.name, layout, hosts, "alone", [("all-reduce", size) for size in sizes])

    def render(self, results: Results) -> str:
        return f"{shares_of_wire(results)}\n\n{turns.times(results)}"


def shares_of_wire(results: Results) -> str:
    def share(layout: str, size: int) -> str:
        nodes = int(layout.partition("x")[0])
        wire = 2 * (nodes - 1) / nodes * size * 8 / (crowd_mbits(size) * TCP_SHARE)
        return show_ratio(ratio(wire, results.cell(layout, "all-reduce/ringd", size)), "{:.0%}")

    rows = ([show_layout(layout), *(share(layout, size) for size in results.sizes)] for layout in results.layouts)
    return table(["Share of the wire", *map(show_size, results.sizes)], rows)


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
