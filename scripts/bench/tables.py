"""A table for each kind of part."""

import itertools
import statistics

from hosts import ranks_per_node
from samples import Results, ratio, show_layout, show_number, show_ratio, show_size, table

# An Ethernet frame of 1,514 bytes carries 1,448 of TCP's.
WIRE_BYTES_PER_MICROSECOND = 125 * 1448 / 1514


def time_rows(results: Results, layout: str) -> list[list[str]]:
    rows = {name: [results.cell(layout, name, size) for size in results.sizes] for name in results.series}
    return [["", name, *map(show_number, cells)] for name, cells in rows.items() if any(cells)]


def by_layout(results: Results, blocks: dict[str, list[list[str]]]) -> str:
    for layout, rows in blocks.items():
        rows[0][0] = show_layout(layout)
    header = ["Layout", "µs per call", *map(show_size, results.sizes)]
    return table(header, (row for rows in blocks.values() for row in rows), labels=2)


def against_peers(results: Results) -> str:
    speedups = []
    for layout in results.layouts:
        cells = [results.speedup(layout, size) for size in results.sizes]
        if known := [cell for cell in cells if cell]:
            speedups.append([show_layout(layout), *map(show_ratio, cells), show_ratio(statistics.geometric_mean(known))])
    times = by_layout(results, {layout: time_rows(results, layout) for layout in results.layouts})
    if not speedups:
        return times
    return table(["Fastest peer ÷ ringd", *map(show_size, results.sizes), "Geometric mean"], speedups) + "\n\n" + times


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


def against_wire(results: Results) -> str:
    rows = []
    for layout in results.layouts:
        nodes = len(ranks_per_node(layout))
        for size in results.sizes:
            limit = 2 * (nodes - 1) / nodes * size / WIRE_BYTES_PER_MICROSECOND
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
        plain, *watched = (results.cell(layout, f"{row}/{name}", 0) or 0 for name in ("plain", "before", "behind"))
        added = [f"{time / plain - 1:+.1%}" if "step" in row else f"{time - plain:+.1f}" for time in watched]
        rows.append([show_layout(layout), row, show_number(plain), *added])
    return table(["Layout", "µs", "Not watched", "Compared before", "Compared behind"], rows, labels=2)
