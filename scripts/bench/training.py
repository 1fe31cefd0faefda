"""Real models under DDP: the time of a step and the loss, in each of ringd's modes beside Gloo."""

import statistics
from collections.abc import Iterator

from contenders import python_with_ringd
from hosts import run
from plot import HEIGHT, WIDTH, box, picture, text
from samples import Results, ratio, show_layout, show_number, show_ratio, table
from tables import rows_of

MODES = ("Gloo", "ringd", "bf16", "int8")
MODELS = ("distilbert/distilgpt2", "distilbert/distilbert-base-uncased")
SEEDS = (1, 2, 3)
COLOURS = dict(zip(MODES, ("black", "#3182bd", "#31a354", "#e6550d"), strict=True))


def model_runs(rounds: int = 5, modes: tuple[str, ...] = MODES) -> Iterator[list[str]]:
    """Fetches the models first, since the test cluster reaches no hub."""
    fetch = "import sys, huggingface_hub as hub; print(hub.snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:]))"
    for model in MODELS:
        folder = run([python_with_ringd(), "-c", fetch, model, "config.json", "model.safetensors", "tokenizer*.json"]).strip()
        yield [model.partition("/")[2].partition("-")[0], folder, str(rounds), *modes]


def seed_runs() -> Iterator[list[str]]:
    return ([str(seed), *MODES] for seed in SEEDS)


def exposed(results: Results) -> str:
    """What communication adds to a step, as a share of what it adds on Gloo."""
    rows, modes = [], [mode for mode in MODES[1:] if any(series.endswith(mode) for series in results.series)]
    for model in rows_of(results):
        for layout in results.layouts:
            alone, gloo, *ours = ((results.cell(layout, f"{model}/{name}", 0) or 0) / 1000 for name in ("No communication", "Gloo", *modes))
            shares = (show_ratio(ratio(time - alone, gloo - alone)) for time in ours)
            rows.append([model, show_layout(layout), show_number(alone), show_number(gloo), *shares])
    names = ("Default" if mode == "ringd" else f"`{mode}`" for mode in modes)
    return table(["Model", "Layout", "Step with no communication (ms)", "Step on Gloo (ms)", *names], rows, labels=2)


def _losses(results: Results, mode: str, step: int) -> list[float]:
    return [results.cell(results.layouts[0], f"{seed}/{mode}", step) or 0 for seed in rows_of(results)]


def last_losses(results: Results) -> str:
    last = {mode: _losses(results, mode, results.sizes[-1]) for mode in MODES}
    rows = ([mode, *(f"{loss:.4f}" for loss in (*losses, statistics.mean(losses)))] for mode, losses in last.items())
    return table([f"Loss after {results.sizes[-1]} steps", *map(str.capitalize, rows_of(results)), "Mean"], rows)


def _panel(left: float, title: str, steps: list[int], curves: list[tuple[str, list[float]]], digits: int) -> Iterator[str]:
    width, top, bottom = WIDTH / 2 - 80, 70, HEIGHT - 40
    low, high = min(min(values) for _, values in curves), max(max(values) for _, values in curves)

    def x_of(step: int) -> float:
        return left + width * step / steps[-1]

    def y_of(value: float) -> float:
        return bottom - (value - low) / ((high - low) or 1) * (bottom - top)

    yield text(left, 22, title, 15, "start")
    yield text(left + width / 2, bottom + 34, "step")
    for quarter in range(5):
        value, step = low + (high - low) * quarter / 4, steps[-1] * quarter // 4
        yield box(left, y_of(value), width, 1, "#ddd")
        yield text(left - 6, y_of(value) + 4, f"{value:.{digits}f}", anchor="end")
        yield text(x_of(step), bottom + 17, str(step))
    for mode, values in curves:
        points = " ".join(f"{x_of(step):.1f},{y_of(value):.1f}" for step, value in zip(steps, values, strict=True))
        yield f'<polyline points="{points}" fill="none" stroke="{COLOURS[mode]}" stroke-width="{3 if mode == "Gloo" else 1.2}"/>'


def loss_curves(results: Results) -> str:
    """On the left the modes hide each other, so the right shows how far each run is from Gloo's with the same seed."""
    by_seed = {mode: list(zip(*(_losses(results, mode, step) for step in results.sizes), strict=True)) for mode in MODES}
    losses = [(mode, list(curve)) for mode, curves in by_seed.items() for curve in curves]
    gaps = [
        (mode, [loss - gloos for loss, gloos in zip(curve, by_seed["Gloo"][seed], strict=True)])
        for mode, curves in by_seed.items()
        for seed, curve in enumerate(curves)
    ]
    shapes = [*_panel(50, "Loss on held-out text, a line for each seed", results.sizes, losses, 2)]
    shapes += _panel(WIDTH / 2 + 60, "The same, less Gloo's loss with that seed", results.sizes, gaps, 3)
    for place, (mode, colour) in enumerate(COLOURS.items()):
        shapes += box(50 + 80 * place, 36, 12, 12, colour), text(67 + 80 * place, 47, mode, anchor="start")
    return picture(shapes)
