"""Measurements, and how they are shown."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass

KIB, MIB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Sample:
    part: str
    layout: str
    # A contender, whose value is microseconds per call, or a quantity with its unit.
    series: str
    size: int
    value: float


class Results:
    """One part's samples. A cell is the median of its runs."""

    def __init__(self, samples: list[Sample]) -> None:
        self.samples = samples
        self.layouts = list(dict.fromkeys(sample.layout for sample in samples))
        self.series = list(dict.fromkeys(sample.series for sample in samples))
        self.sizes = sorted({sample.size for sample in samples})

    def cell(self, layout: str, series: str, size: int) -> float | None:
        runs = [s.value for s in self.samples if (s.layout, s.series, s.size) == (layout, series, size)]
        return statistics.median(runs) if runs else None

    def fastest_peer(self, layout: str, size: int) -> float | None:
        cells = (self.cell(layout, series, size) for series in self.series if series != "ringd")
        return min((cell for cell in cells if cell is not None), default=None)

    def speedup(self, layout: str, size: int) -> float | None:
        return ratio(self.fastest_peer(layout, size), self.cell(layout, "ringd", size))


def ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above is not None and below else None


def show_size(size: int) -> str:
    for unit, name in ((MIB, "MiB"), (KIB, "KiB")):
        if size >= unit and size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size:,} B"


def show_layout(layout: str) -> str:
    return layout.replace("x", "×").replace("-", ", ")


def show_number(value: float | None) -> str:
    """Three significant digits, with no exponent."""
    return "" if value is None else f"{float(f'{value:.3g}'):,.10g}"


def show_ratio(value: float | None, form: str = "{:.2f}") -> str:
    return "" if value is None else form.format(value)


def table(header: list[str], rows: Iterable[list[str]], labels: int = 1) -> str:
    """A Markdown table that also lines up in a terminal. The first columns are labels; the rest are numbers."""
    lines = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * (width - 1) + ("-" if i < labels else ":") for i, width in enumerate(widths)])
    return "\n".join(
        "| " + " | ".join(c.ljust(widths[i]) if i < labels else c.rjust(widths[i]) for i, c in enumerate(line)) + " |" for line in lines
    )
