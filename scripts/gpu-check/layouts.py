"""Times all-reduces of CPU ranks beside Gloo's, on layouts up to this machine's core count."""

import json
import os
import sys
import time

from steps import HERE, RINGD, Steps

SIZES = {"8 B": 8, "4 KiB": 4 << 10, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "25 MiB": 25 << 20}
# A layout is not begun with fewer seconds left.
LEAST_SECONDS = 45


def layouts(cores: int) -> list[tuple[int, int]]:
    """Returns pairs of nodes and ranks per node. Further nodes are daemons that talk over loopback."""
    counts = sorted({cores, *(1 << power for power in range(1, cores.bit_length()))}, reverse=True)
    several = [(2, cores // 2), (4, cores // 4), (min(cores, 8), 1), (2, 1)]
    return [(1, count) for count in counts] + [layout for layout in dict.fromkeys(several) if layout[1]]


def time_all(steps: Steps) -> None:
    cores, sizes, rows = len(os.sched_getaffinity(0)), [str(size) for size in SIZES.values()], []
    programs = {
        "ringd": [RINGD, "bench", "--json", "--sizes", ",".join(sizes)],
        "Gloo": [sys.executable, str(HERE / "gloobench.py"), *sizes],
    }
    for nodes, ranks in layouts(cores):
        if steps.deadline - time.monotonic() < LEAST_SECONDS:
            print(f"No time is left for {nodes}x{ranks}; give more with --seconds.")
            continue
        for name, program in programs.items():
            launch = [RINGD, "run", "-n", str(nodes * ranks), "--nodes", str(nodes), "--"]
            log = steps.run(f"cpu {nodes}x{ranks}, {name}", [*launch, *program], 0.5)
            rows.append((f"{nodes}x{ranks}", name, [json.loads(line)["time_us"] for line in log.splitlines() if line.startswith("{")]))
    print(f"\nAll-reduce of float32 on {cores} cores, in microseconds")
    print(f"{'nodes x ranks':20}", *(f"{name:>10}" for name in SIZES))
    for layout, name, times in rows:
        print(f"{layout:13} {name:6}", *(f"{taken:10.1f}" for taken in times))
