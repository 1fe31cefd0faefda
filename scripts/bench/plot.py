"""The plot of ringd's speed against the fastest peer's, as SVG."""

import math

from samples import Results, show_layout, show_size

WIDTH, HEIGHT = 880, 380
LEFT, RIGHT, TOP, BOTTOM = 50, 870, 70, 340
COLOURS = ("#c6dbef", "#9ecae1", "#6baed6", "#3182bd", "#08519c", "#08306b")


def text(x: float, y: float, words: str, size: int = 13, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" font-size="{size}" text-anchor="{anchor}">{words}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{colour}"/>'


def picture(shapes: list[str]) -> str:
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif">'
    return "\n".join([opening, box(0, 0, WIDTH, HEIGHT, "white"), *shapes, "</svg>\n"])


def speedups(results: Results) -> str | None:
    """Bars on a logarithmic axis, which rise from 1 where ringd wins and hang from it where ringd loses."""
    bars = {
        (group, place): speedup
        for group, layout in enumerate(results.layouts)
        for place, size in enumerate(results.sizes)
        if (speedup := results.speedup(layout, size))
    }
    if not bars:
        return None
    low = min(-1, math.floor(math.log2(min(bars.values())) - 0.2))
    high = max(1, math.ceil(math.log2(max(bars.values()))))

    def y_of(speedup: float) -> float:
        return BOTTOM - (math.log2(speedup) - low) / (high - low) * (BOTTOM - TOP)

    shapes = [text(LEFT, 22, "All-reduce: the fastest peer's time ÷ ringd's (above 1, ringd is faster)", 15, "start")]
    for power in range(low, high + 1):
        shapes.append(box(LEFT, y_of(2**power), RIGHT - LEFT, 1, "#ddd" if power else "black"))
        shapes.append(text(LEFT - 6, y_of(2**power) + 4, f"{2**power:g}×", anchor="end"))
    for place, size in enumerate(results.sizes):
        shapes.append(box(LEFT + 90 * place, 36, 12, 12, COLOURS[place % len(COLOURS)]))
        shapes.append(text(LEFT + 90 * place + 17, 47, show_size(size), anchor="start"))
    group_width = (RIGHT - LEFT) / len(results.layouts)
    bar_width = group_width / (len(results.sizes) + 1)
    for group, layout in enumerate(results.layouts):
        shapes.append(text(LEFT + (group + 0.5) * group_width, BOTTOM + 17, show_layout(layout)))
    shapes.append(text((LEFT + RIGHT) / 2, BOTTOM + 34, "nodes × ranks per node"))
    for (group, place), speedup in bars.items():
        x, y = LEFT + group * group_width + (place + 0.5) * bar_width, y_of(speedup)
        shapes.append(box(x + 1, min(y, y_of(1)), bar_width - 2, abs(y - y_of(1)), COLOURS[place % len(COLOURS)]))
        shapes.append(text(x + bar_width / 2, y - 4 if speedup >= 1 else y + 12, f"{speedup:.1f}", 10))
    return picture(shapes)
