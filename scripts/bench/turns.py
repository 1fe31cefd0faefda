"""ringd and each MPI in the same processes, in short alternating turns."""

import itertools
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from contenders import Contender, Mpi
from hosts import RINGD, Hosts, run, say
from samples import Results, Sample, show_layout, show_number, show_ratio, show_size, table
from tables import span

RATIO = " (times as long as ringd)"


def take_turns(part: str, layout: str, peer: str, output: str, cells: list[tuple[str, int]]) -> Iterator[Sample]:
    """Reads what calls.c has printed. A series is named "call/contender"."""
    for (call, size), line in zip(cells, output.splitlines(), strict=True):
        for series, value in zip(("ringd", peer, peer + RATIO), map(float, line.split()), strict=True):
            if value:
                yield Sample(part, layout, f"{call}/{series}", size, value)


@dataclass(frozen=True)
class Turns:
    name: str
    # One of those of calls.c.
    pace: str
    calls: tuple[str, ...]
    layouts: tuple[str, ...]
    sizes: tuple[int, ...]
    # Two of the contenders of calls.c. The first is called ringd.
    pair: tuple[str, str] = ("api", "mpi")

    def can_run(self, hosts: Hosts, layout: str) -> bool:
        return hosts.can_place(layout)

    def run(self, hosts: Hosts, layout: str, peers: list[Contender], rounds: int) -> Iterator[Sample]:
        cells = [(call, size) for call in self.calls for size in self.sizes]
        arguments = [self.pace, *self.pair, *(f"{call}:{size}" for call, size in cells)]
        wrapper = [RINGD, "run", *(["--replace-backend"] if "layer" in self.pair else []), "--"]
        for peer in peers * ((rounds + 1) // 2):
            if isinstance(peer, Mpi) and peer.calls and (command := peer.launch(hosts, layout, [*wrapper, peer.calls, *arguments])):
                say(f"{self.name} {layout} {peer.name}")
                yield from take_turns(self.name, layout, peer.name, run(hosts.on("head", command), hosts.env), cells)

    def render(self, results: Results) -> str:
        return f"{speedups(results)}\n\n{times(results)}"


def times(results: Results) -> str:
    rows = (
        [show_layout(layout), series, *(show_number(results.cell(layout, series, size)) for size in results.sizes)]
        for layout in results.layouts
        for series in sorted(results.series)
    )
    return table(["Layout", "µs per call", *map(show_size, results.sizes)], (row for row in rows if any(row[2:])), labels=2)


def speedups(results: Results) -> str:
    """The lowest of the peers' ratios."""
    rows = []
    for call in dict.fromkeys(series.partition("/")[0] for series in results.series):
        peers = [series for series in results.series if series.startswith(f"{call}/") and series.endswith(RATIO)]
        for layout in results.layouts:
            cells = [min(cell for series in peers if (cell := results.cell(layout, series, size))) for size in results.sizes]
            rows.append([call, show_layout(layout), *map(show_ratio, cells), show_ratio(statistics.geometric_mean(cells))])
    return table(["Fastest MPI ÷ ringd", "Layout", *map(show_size, results.sizes), "Geometric mean"], rows, labels=2)


def in_brief(results: Results) -> str:
    """The span of all ratios."""
    ratios = [series for series in results.series if series.endswith(RATIO)]
    return span(results.cell(*cell) for cell in itertools.product(results.layouts, ratios, results.sizes))
