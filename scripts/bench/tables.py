"""A table for each kind of part, and the summaries of them that the manual shows."""

import itertools
import statistics
from collections.abc import Iterable

from hosts import ranks_per_node
from samples import Results, ratio, show_layout, show_number, show_ratio, show_size, table

# An Ethernet frame of 1,514 bytes carries 1,448 of TCP's.
TCP_SHARE = 1448 / 1514
WIRE_BYTES_PER_MICROSECOND = 125 * TCP_SHARE


def time_rows(results: Results, layout: str) -> list[list[str]]:
    rows = {name: [results.cell(layout, name, size) for size in results.sizes] for name in results.series}
    return [["", name, *map(show_number, cells)] for name, cells in rows.items() if any(cells)]


def by_layout(results: Results, blocks: dict[str, list[list[str]]]) -> str:
    for layout, rows in blocks.items():
        rows[0][0] = show_layout(layout)
    header = ["Layout", "µs per call", *map(show_size, results.sizes)]
    return table(header, (row for rows in blocks.values() for row in rows), labels=2)


def mean_speedups(results: Results) -> dict[str, float]:
    known = {layout: [cell for size in results.sizes if (cell := results.speedup(layout, size))] for layout in results.layouts}
    return {layout: statistics.geometric_mean(cells) for layout, cells in known.items() if cells}


def speedups(results: Results) -> str:
    rows = (
        [show_layout(layout), *(show_ratio(results.speedup(layout, size)) for size in results.sizes), show_ratio(mean)]
        for layout, mean in mean_speedups(results).items()
    )
    return table(["Fastest peer ÷ ringd", *map(show_size, results.sizes), "Geometric mean"], rows)


def against_peers(results: Results) -> str:
    times = by_layout(results, {layout: time_rows(results, layout) for layout in results.layouts})
    return f"{speedups(results)}\n\n{times}" if mean_speedups(results) else times


def against_first(results: Results) -> str:
    """Each variant's speed as a multiple of the first one's."""
    blocks = {}
    for layout in results.layouts:
        blocks[layout] = rows = time_rows(results, layout)
        for row in rows[1:]:
            for column, size in enumerate(results.sizes, start=2):
                speed = ratio(results.cell(layout, rows[0][1], size), results.cell(layout, row[1], size))
                row[column] += show_ratio(speed, " ({:.2f}× as fast)")
    return by_layout(results, blocks)


def wire_time(layout: str, size: int) -> float:
    nodes = len(ranks_per_node(layout))
    return 2 * (nodes - 1) / nodes * size / WIRE_BYTES_PER_MICROSECOND


def against_wire(results: Results) -> str:
    rows = []
    for layout in results.layouts:
        for size in results.sizes:
            limit = wire_time(layout, size)
            times = [results.cell(layout, name, size) for name in results.series]
            cells = [f"{time / 1000:.0f} ({limit / time:.0%})" if time else "" for time in times]
            rows.append([show_layout(layout), show_size(size), f"{limit / 1000:.0f}", *cells])
    return table(["Layout", "ms per call (share of the wire)", "The wire allows", *results.series], rows, labels=2)


def steps(results: Results) -> str:
    rows = []
    for smaller, size in zip([0, *results.sizes], results.sizes, strict=False):
        row = [show_size(size)]
        for layout in results.layouts:
            time = results.cell(layout, "ringd", size)
            row.append(show_number(time) + show_ratio(ratio(time, results.cell(layout, "ringd", smaller)), " ({:.1f}×)"))
        rows.append(row)
    return table(["µs per call (× the row above)", *map(show_layout, results.layouts)], rows)


def quantities(results: Results) -> str:
    rows = ([show_layout(layout), *(show_number(results.cell(layout, name, 0)) for name in results.series)] for layout in results.layouts)
    return table(["Layout", *results.series], rows)


def rows_of(results: Results) -> list[str]:
    return list(dict.fromkeys(series.partition("/")[0] for series in results.series))


def overhead(results: Results) -> str:
    rows = []
    for layout, size, row in itertools.product(results.layouts, results.sizes, rows_of(results)):
        idle, ours = (results.cell(layout, f"{row}/{name}", size) or 0 for name in ("A backend that does nothing", "ringd"))
        rows.append([show_layout(layout), f"{show_size(size)}, {row}", *map(show_number, (idle, ours, ours - idle))])
    return table(["Layout", "µs per all-reduce", "A backend that does nothing", "ringd", "Difference"], rows, labels=2)


def against_gloo(results: Results) -> str:
    def cell(layout: str, row: str, size: int) -> str:
        gloo, ours = (results.cell(layout, f"{row}/{name}", size) for name in ("Gloo", "ringd"))
        return show_number(ours) + show_ratio(ratio(gloo, ours), " ({:.2f}×)")

    blocks = {
        layout: [["", row, *(cell(layout, row, size) for size in results.sizes)] for row in rows_of(results)] for layout in results.layouts
    }
    return by_layout(results, blocks)


def training_steps(results: Results) -> str:
    rows, names = [], ("No communication", "Gloo", "ringd")
    for layout, row in itertools.product(results.layouts, rows_of(results)):
        alone, gloo, ours = times = [(results.cell(layout, f"{row}/{name}", 0) or 0) / 1000 for name in names]
        rows.append([show_layout(layout), row, *map(show_number, times), show_ratio(ratio(ours - alone, gloo - alone))])
    return table(["Layout", "ms per step", *names, "Exposed time, ringd ÷ Gloo"], rows, labels=2)


def watching(results: Results) -> str:
    rows = []
    for layout, row in itertools.product(results.layouts, rows_of(results)):
        plain, *watched = (results.cell(layout, f"{row}/{name}", 0) or 0 for name in ("plain", "behind", "before"))
        added = [f"{time / plain - 1:+.1%}" if "step" in row else f"{time - plain:+.1f}" for time in watched]
        rows.append([show_layout(layout), row, show_number(plain), *added])
    return table(["Layout", "µs", "Not watched", "Watched", "Compared before"], rows, labels=2)


def on_each_layout(figures: dict[str, str]) -> str:
    return "; ".join(f"{figure} on {show_layout(layout)}" for layout, figure in figures.items())


def span(ratios: Iterable[float | None]) -> str:
    known = [value for value in ratios if value]
    return f"{show_ratio(min(known, default=None))} to {show_ratio(max(known, default=None))}"


def variants_in_brief(results: Results) -> str:
    first, *others = results.series
    cells = itertools.product(results.layouts, others, results.sizes)
    return span(ratio(results.cell(layout, first, size), results.cell(layout, name, size)) for layout, name, size in cells)


def wire_in_brief(results: Results) -> str:
    size = results.sizes[-1]
    shares = {layout: ratio(wire_time(layout, size), results.cell(layout, "ringd", size)) for layout in results.layouts}
    return on_each_layout({layout: show_ratio(share, "{:.0%}") for layout, share in shares.items()})


def gloo_in_brief(results: Results) -> str:
    def ratios(layout: str) -> Iterable[float | None]:
        for row, size in itertools.product(rows_of(results), results.sizes):
            yield ratio(results.cell(layout, f"{row}/Gloo", size), results.cell(layout, f"{row}/ringd", size))

    return on_each_layout({layout: span(ratios(layout)) for layout in results.layouts})


def training_in_brief(results: Results) -> str:
    def exposed(layout: str, row: str) -> str:
        alone, gloo, ours = (results.cell(layout, f"{row}/{name}", 0) or 0 for name in ("No communication", "Gloo", "ringd"))
        return f"{show_ratio(ratio(ours - alone, gloo - alone))} for {row}"

    return on_each_layout({layout: " and ".join(exposed(layout, row) for row in rows_of(results)) for layout in results.layouts})
