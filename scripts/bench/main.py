"""Measures ringd and its peers, prints the tables, and puts the ratios into docs/performance.md and the times into docs/performance.csv.

Each part replaces only its own rows and its own section.
A run that --layouts, --sizes, --peers or --rounds has changed leaves both files alone.
"""

import argparse
import csv
import dataclasses
import itertools
import json
import platform
import re
import signal
import sys
import time
from pathlib import Path

import plot
import training
from contenders import PEERS, install_all
from hosts import BUILD, CORES, RINGD, ROOT, RunError, cluster_obstacle, open_hosts, ranks_per_node, run, say
from parts import ON_THE_PAGE, PARTS, Census, Part, Timing
from samples import KIB, MIB, Results, Sample
from turns import Turns

PAGE = ROOT / "docs" / "performance.md"
DATA = PAGE.with_suffix(".csv")
ROUNDS = 5


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench/main.py", description=__doc__)
    names = [part.name for part in PARTS]
    parser.add_argument("--parts", help=f"some of {','.join(names)}")
    parser.add_argument("--layouts", help="instead of each part's own, such as 1x2,3+1+1,2x1-bound,2x2-grouped; for scale, such as 16x1")
    parser.add_argument("--sizes", help="instead of each part's own, such as 8,4K,25M")
    parser.add_argument("--peers", help=f"none, or some of {','.join(PEERS)}")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="runs per cell of speed; other parts take half (default %(default)s)")
    parser.add_argument("--no-cluster", action="store_true", help="run only what needs no test cluster")
    parser.add_argument("--no-docs", action="store_true", help="leave the page and its data file alone")
    parser.add_argument("--render", type=Path, metavar="JSON", help="measure nothing; use an earlier run's file")
    options = parser.parse_args()
    if options.layouts or options.sizes or options.peers or options.rounds != ROUNDS:
        options.no_docs = True
    try:
        if options.rounds < 1:
            raise ValueError("--rounds wants at least 1")
        wanted = choose(options.parts, names)
        options.peers = [] if options.peers == "none" else choose(options.peers, list(PEERS))
        options.parts = [narrow(part, options.layouts, options.sizes) for part in PARTS if part.name in wanted]
    except ValueError as error:
        parser.error(str(error))
    return options


def choose(text: str | None, known: list[str]) -> list[str]:
    chosen = text.split(",") if text else known
    for name in chosen:
        if name not in known:
            raise ValueError(f"unknown name {name!r}; use some of {','.join(known)}")
    return chosen


def parse_size(text: str) -> int:
    if not (match := re.fullmatch(r"([1-9][0-9]{0,9})([KM]?)", text)):
        raise ValueError(f"bad size {text!r}; write bytes such as 8, 4K or 25M")
    return int(match[1]) * {"": 1, "K": KIB, "M": MIB}[match[2]]


def narrow(part: Part, layouts: str | None, sizes: str | None) -> Part:
    if layouts:
        part = dataclasses.replace(part, layouts=tuple(layouts.split(",")))
    for layout in part.layouts:
        if part.name in ("latency", "crowd"):
            if not re.fullmatch(r"([2-9]|[1-9][0-9])x[1-4]", layout):
                raise ValueError(f"the part {part.name} wants layouts such as 12x1, not {layout!r}; choose others with --parts")
        elif part.name != "scale":
            ranks_per_node(layout)
        elif not re.fullmatch(r"[1-9][0-9]{0,2}x1", layout):
            raise ValueError(f"the part scale wants layouts such as 64x1, not {layout!r}; choose others with --parts")
    if sizes and not isinstance(part, Census):
        part = dataclasses.replace(part, sizes=tuple(map(parse_size, sizes.split(","))))
    return part


def describe_machine(versions: list[str]) -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    machine = f"{CORES} cores of {model[1] if model else platform.machine()}, Linux {platform.release()}"
    return f"Measured on {machine}, with {'; '.join([run([RINGD, 'version']).strip(), *versions])}."


def measure(options: argparse.Namespace) -> Path:
    """Returns the file of raw results. It is also written when a run fails or is interrupted."""
    BUILD.mkdir(parents=True, exist_ok=True)
    has_peers = any(isinstance(part, Turns) or (isinstance(part, Timing) and part.has_peers) for part in options.parts)
    peers, versions = install_all(options.peers if has_peers else [])
    if has_peers and "mpich5" in options.peers:
        say(f"MPICH spins while it waits, so it is skipped where ranks outnumber the {CORES} cores")
    if obstacle := cluster_obstacle():
        say(f"the test cluster needs {obstacle}")
    machine, path = describe_machine(versions), BUILD / time.strftime("%Y%m%d-%H%M%S.json")
    samples: list[Sample] = []
    try:
        with open_hosts(clustered=not (obstacle or options.no_cluster)) as hosts:
            for part in options.parts:
                for layout in part.layouts:
                    if part.can_run(hosts, layout):
                        samples.extend(part.run(hosts, layout, peers, options.rounds))
                    else:
                        say(f"{part.name} {layout}: skipped without the test cluster")
    finally:
        raw = {"machine": machine, "samples": [dataclasses.asdict(sample) for sample in samples]}
        path.write_text(json.dumps(raw, indent=1))
        say(f"raw results: {path}")
    return path


def rewrite_section(name: str, content: str) -> None:
    opening, closing = f"<!-- bench:{name} -->", f"<!-- /bench:{name} -->"
    page = PAGE.with_name("compression.md") if name == "losses" else PAGE
    before, _, rest = page.read_text(encoding="utf-8").partition(opening)
    old, found, after = rest.partition(closing)
    if found:
        # A section is either a block of its own, or a phrase inside a line.
        gap = "\n" if old.startswith("\n") else ""
        page.write_text(f"{before}{opening}{gap}{content}{gap}{closing}{after}", encoding="utf-8")
    else:
        say(f"{page} has no section from {opening} to {closing}")


def rewrite_rows(name: str, results: Results) -> None:
    header, *rows = csv.reader(DATA.read_text(encoding="utf-8").splitlines())
    rows = [row for row in rows if row[0] != name]
    for layout, series, size in itertools.product(results.layouts, results.series, results.sizes):
        if (value := results.cell(layout, series, size)) is not None:
            rows.append([name, layout, series, str(size), f"{float(f'{value:.4g}'):.10g}"])
    with DATA.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *sorted(rows, key=lambda row: row[0])])


def report(path: Path, options: argparse.Namespace) -> None:
    raw = json.loads(path.read_text())
    samples = [Sample(**sample) for sample in raw["samples"]]
    print(raw["machine"])
    for part in options.parts:
        results = Results([sample for sample in samples if sample.part == part.name])
        if not results.samples:
            continue
        print(f"\n{part.name}\n\n{part.render(results)}")
        if options.no_docs:
            continue
        rewrite_rows(part.name, results)
        if summarise := ON_THE_PAGE.get(part.name):
            rewrite_section(part.name, summarise(results))
        if part.name == "losses":
            PAGE.with_name("losses.svg").write_text(training.loss_curves(results), encoding="utf-8")
        if part.name == "speed":
            rewrite_section("machine", raw["machine"])
            if picture := plot.speedups(results):
                PAGE.with_suffix(".svg").write_text(picture, encoding="utf-8")


def main() -> None:
    options = parse_arguments()
    # Unwinding takes the cluster down.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        report(options.render or measure(options), options)
    except (RunError, OSError) as error:
        sys.exit(f"bench: {error}")
    except KeyboardInterrupt:
        sys.exit("bench: interrupted")


if __name__ == "__main__":
    main()
